"""Baseline JPEG decoded wholly on the GPU, to exactly libjpeg's pixels.

The host only reads headers (jobs.py). Kernels strip the scan of its markers (scan.py), decode its Huffman codes in
parallel (entropy.py), and make the window's pixels (pixels.py). Whatever they doubt goes back to libjpeg.

A batch takes two uploads and 19 launches, however ragged it is. Every loop has a bound that a file's content cannot
raise, and every store is into memory that the host sized.
"""
