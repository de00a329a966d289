"""Running a trained model: windows, prediction and export."""
