"""Crops, flips and resizes, along the axes."""
