"""Training on several devices: finding, starting and connecting the ranks."""
