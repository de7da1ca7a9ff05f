"""Framework plugins. Import them from `pipeflow.plugin`."""
