_target_: my_task.MirrorConsistency
weight: 1.0  # of the disagreement, beside the loss
