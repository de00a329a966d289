"""Running a trained model: scores, windows, prediction and export."""
