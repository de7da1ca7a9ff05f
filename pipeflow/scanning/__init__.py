"""`pipeflow.scan`: one pass over a whole data set, kept on disk for as long as it is known to be current."""
