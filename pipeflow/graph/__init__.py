"""Tracing: from a user's function to an immutable graph of operators."""
