"""Operators whose output depends on a neighbourhood or a histogram."""
