"""Input and output within a graph."""
