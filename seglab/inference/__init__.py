"""The parts of prediction and export that do not depend on the task."""
