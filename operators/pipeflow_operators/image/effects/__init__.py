"""Operators that mask, paste, degrade or decorate images."""
