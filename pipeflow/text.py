"""Showing text that came from a file, or from its name."""


def printable(text: str) -> str:
    """With escapes for whatever could steer a terminal, start a line of its own or fail to encode."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
