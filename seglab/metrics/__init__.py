"""The parts of scoring that do not depend on the task. Each task defines its own metrics."""
