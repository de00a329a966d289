from seglab.tasks.classification.metrics import MultiLabelScorer, average_precisions

__all__ = ["MultiLabelScorer", "average_precisions"]
