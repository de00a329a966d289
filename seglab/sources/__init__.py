"""Data sets on disk, read as samples. Start at `base`; `formats` has the data sets themselves."""
