"""Basics for all of seglab: sample types, errors, atomic file writes and terminal output."""
