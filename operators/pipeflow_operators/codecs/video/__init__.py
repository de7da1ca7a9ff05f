"""Exact frames from video files, through PyAV."""
