"""The image engine: operators that only plan, their fusion, and the kernels of both devices."""
