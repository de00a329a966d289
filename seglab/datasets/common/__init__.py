"""Code that several dataset formats share."""
