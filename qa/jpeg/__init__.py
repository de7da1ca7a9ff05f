"""pipeflow's CUDA JPEG decoder against Pillow, on a folder of real files."""
