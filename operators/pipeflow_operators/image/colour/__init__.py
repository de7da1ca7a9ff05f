"""Changes of each pixel by itself. Any chain of them is one pass."""
