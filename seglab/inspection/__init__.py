"""Looking at data: checks and previews."""
