"""From a user's settings and function to the graph that runs."""
