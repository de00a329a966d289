"""What seglab costs and scores: `python -m benchmarks --help`."""

import os

# Albumentations would otherwise ask the network for a newer version whenever it is imported.
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
