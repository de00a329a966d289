"""Rules that choose unset settings from the dataset statistics and the time budget."""
