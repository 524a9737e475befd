"""From a Dataset to batches: the cache, augmentation and the loader."""
