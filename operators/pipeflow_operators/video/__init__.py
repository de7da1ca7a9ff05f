"""Exact frames from video files, through PyAV. The video readers and the decoder share this."""
