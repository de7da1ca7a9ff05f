"""Parquet rows for Lightning, with the arguments of Horovod's `PetastormDataModule`."""
