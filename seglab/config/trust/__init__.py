"""What a checkpoint may ask for without `trust=true`. docs/checkpoints.md states the rules."""
