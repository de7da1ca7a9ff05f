"""JPEG, on the host and on the GPU."""
