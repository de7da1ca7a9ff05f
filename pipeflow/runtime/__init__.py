"""Running a graph: which samples, on which threads, in which memory."""
