# Or your subclass of the task, for another training step.
_target_: seglab.parts.${seglab.by_labels:ClassificationTask,MultiLabelTask}
aux_weight: 0.4  # what the loss of each auxiliary head counts for
