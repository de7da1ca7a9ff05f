"""Baseline JPEG decoded wholly on the GPU, to exactly libjpeg's pixels. docs/gpu.md describes the schedule.

The host only reads headers (jobs.py). Kernels strip the scan of its markers (scan.py), decode its Huffman codes in
parallel (entropy.py), and make the window's pixels (pixels.py). Whatever they doubt goes back to libjpeg.
"""
