"""The dataset index: hashes, sizes and label counts of every sample, scanned once and cached."""
