"""Training on Cerebras CS-X systems. `hardware` can be imported without cerebras-pytorch."""
