"""Data and functions that come from Python."""
