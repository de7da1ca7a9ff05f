"""Bytes to text, for every reader of text files."""

import warnings

from pipeflow.errors import DataWarning
from pipeflow_operators.storage import display

_CANDIDATES = ["utf_8", "utf_16", "cp1252"]  # the earlier wins, since nearly any bytes are valid in the last


def checked(encoding: str | None) -> str | None:
    """A reader's `encoding` argument."""
    try:
        if encoding is not None:
            "a".encode(encoding)
    except (LookupError, TypeError):
        raise ValueError(f'encoding must name a text encoding, such as "cp1251", not {encoding!r}') from None
    return encoding


def detected(data: bytes) -> str:
    if data.isascii():
        return "utf_8"
    from charset_normalizer import from_bytes

    # Its judgement of what looks like prose is switched off: tables, names and short files do not.
    matches = from_bytes(data, cp_isolation=_CANDIDATES, threshold=float("inf"), preemptive_behaviour=False)
    return min((match.encoding for match in matches), key=_CANDIDATES.index, default="cp1252")


def decode(data: bytes, encoding: str | None, errors: str = "strict") -> tuple[str, bool]:
    """The text without its byte order mark, and whether its encoding is only a guess, which calls for `warn`."""
    used = encoding or detected(data)
    guessed = not encoding and used == "cp1252"
    try:
        text = data.decode(used, "replace" if guessed and errors == "strict" else errors)
    except UnicodeError as error:
        raise ValueError(f"it is not text in {used} ({error}); is encoding= right?") from None
    return text.removeprefix("\ufeff").removeprefix("\xef\xbb\xbf" * guessed), guessed


def warn(path: str) -> None:
    warnings.warn(
        f"{display(path)} is neither UTF-8 nor UTF-16, so it is read as cp1252 (Western Windows), which may garble "
        'its text. Name its encoding, such as encoding="cp1252" or encoding="cp1251", or save it as UTF-8',
        DataWarning,
        stacklevel=1,
    )
