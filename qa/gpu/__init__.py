"""Everything that needs a real GPU. Run it with `qa/run gpu`."""
