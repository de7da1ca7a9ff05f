"""torch's `DataLoader`, run by a pipeline."""
