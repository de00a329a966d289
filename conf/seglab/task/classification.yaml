# To change the training step, name your subclass of the task.
_target_: seglab.parts.${seglab.by_labels:ClassificationTask,MultiLabelTask}
aux_weight: 0.4  # the weight of each auxiliary head's loss
