"""The checkpoint format, the run folder, their migrations, and the trust check."""
