"""Showing users what a pipeline does, and where its time goes."""
