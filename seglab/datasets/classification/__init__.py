"""Classification datasets, labelled by class folders or by tables."""
