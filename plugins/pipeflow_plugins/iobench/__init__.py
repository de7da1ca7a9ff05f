"""`pipeflow iobench`: emulated training over real reads, in the manner of DLIO and MLPerf Storage."""
