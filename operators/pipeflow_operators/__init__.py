"""The built-in operators. Use them through `pipeflow.fn`."""
