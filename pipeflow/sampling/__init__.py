"""Which samples make each batch, their random draws, and the position as saved data."""
