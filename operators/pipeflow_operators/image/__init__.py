"""Operators on images, by subject."""
