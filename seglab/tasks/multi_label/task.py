from seglab.tasks.classification.task import MultiLabelCriterion, MultiLabelTask

__all__ = ["MultiLabelCriterion", "MultiLabelTask"]
