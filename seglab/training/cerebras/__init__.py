"""Training on the Cerebras runtime. `hardware` and `limits` do not need its package."""
