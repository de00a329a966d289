"""Training: losses, optimisers, training loops, logging, resuming and multi-device runs."""
