"""Pipelines and Parquet files as Lightning data modules."""

from pipeflow_plugins.lightning import DataModule
from pipeflow_plugins.parquet.module import ParquetDataModule

PetastormDataModule = ParquetDataModule

__all__ = ["DataModule", "ParquetDataModule", "PetastormDataModule"]
