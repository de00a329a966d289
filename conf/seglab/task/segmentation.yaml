_target_: seglab.parts.SegmentationTask  # or your subclass of it, for another training step
aux_weight: 0.4  # the weight of each auxiliary head's loss
