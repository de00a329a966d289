"""What a run stores: the checkpoint format, the run folder and their migrations."""
