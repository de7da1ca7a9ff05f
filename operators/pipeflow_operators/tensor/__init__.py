"""Operators on arrays of any shape."""
