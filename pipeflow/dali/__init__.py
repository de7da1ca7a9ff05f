"""What only DALI's scripts need: its other modules, methods and kinds of function. The engine uses none of it."""
