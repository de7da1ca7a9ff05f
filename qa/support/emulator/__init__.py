"""A GPU in host memory, for tests. What passes on it has not run on a GPU."""
