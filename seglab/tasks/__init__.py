"""What is learnt: a LightningModule for each kind of problem."""
