"""Looking at data and results: checks, previews and sweep reports."""
