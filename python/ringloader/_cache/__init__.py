"""The parts of CachedDataset and ThreadedDataset. They need no torch."""
