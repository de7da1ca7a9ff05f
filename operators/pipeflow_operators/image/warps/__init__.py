"""Geometry that is not aligned with the axes."""
