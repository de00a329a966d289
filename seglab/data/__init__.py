"""From samples to batches: order, caching, batching and the data module."""
