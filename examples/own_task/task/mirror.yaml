_target_: my_task.MirrorConsistency
weight: 1.0  # the weight of the consistency loss
