"""Samples made of several others."""
