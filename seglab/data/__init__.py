"""The DataModule, and the sampling, caching, batching and worker processes behind its loaders."""
