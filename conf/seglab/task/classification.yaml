_target_: seglab.parts.ClassificationTask  # or your subclass of it, for another training step
aux_weight: 0.4  # what the loss of each auxiliary head counts for
