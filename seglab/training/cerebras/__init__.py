"""Training on the Cerebras runtime. `hardware` and `unet` import without its package."""
