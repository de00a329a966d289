"""The metrics code that all tasks share. Each task's own metrics are in `seglab.tasks`."""
