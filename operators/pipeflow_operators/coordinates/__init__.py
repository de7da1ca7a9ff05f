"""Affine matrices, points and windows."""
