"""Data sets on disk, read as samples: one module a format."""
