"""Writers of small data sets. Each module has a `write_examples(folder)` for its readers' docstrings."""
