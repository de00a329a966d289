"""Choosing the settings that the user leaves unset, from the training split and the time."""
