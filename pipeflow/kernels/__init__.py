"""The compiled code behind the image families: tables and filters for both devices, and kernels for each."""
