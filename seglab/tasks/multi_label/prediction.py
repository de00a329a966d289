from seglab.tasks.classification.prediction import MultiLabelPredictor, MultiLabelWriter

__all__ = ["MultiLabelPredictor", "MultiLabelWriter"]
