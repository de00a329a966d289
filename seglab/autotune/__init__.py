"""Autotuning: rules that choose unset training settings from the data and the time budget."""
