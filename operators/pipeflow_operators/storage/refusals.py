"""What a store's errors mean. Each library reports an HTTP status in its own way."""

import contextlib
import email.utils
import re
import ssl
import time

from pipeflow_operators.storage.web import Oversized, Replaced, WrongRange

_LASTING = (
    *(FileNotFoundError, IsADirectoryError, NotADirectoryError, Oversized, Replaced, WrongRange),
    *(ssl.SSLCertVerificationError, TypeError, NotImplementedError),
)
_LOGIN = re.compile("Credential|Authentication|RefreshError")  # in the names of botocore's, Azure's and Google's errors
_LONGEST_WAIT = 600.0


def real_cause(error: BaseException) -> BaseException:
    """fsspec reports any failure to look a web file up as its absence."""
    hidden = error.__cause__ if isinstance(error, FileNotFoundError) else None
    from_web = type(hidden).__module__.startswith("aiohttp") or isinstance(hidden, TimeoutError)
    return hidden if hidden is not None and from_web else error


def status_of(error: BaseException) -> int | None:
    holders = error, getattr(error, "response", None)
    values = (getattr(holder, name, None) for holder in holders for name in ("status", "status_code", "code"))
    return next((value for value in values if isinstance(value, int) and 400 <= value < 600), None)


def is_denied(error: BaseException) -> bool:
    """Whether a login is missing, or has been refused. gcsfs says so only in words."""
    return (
        isinstance(error, PermissionError)
        or status_of(error) in (401, 403, 407)
        or bool(_LOGIN.search(type(error).__name__) and not getattr(error, "retryable", False))
        or bool(re.match(r"Forbidden: |Bad Request: .*credentials", str(error), re.DOTALL))
    )


def is_lasting(error: BaseException) -> bool:
    if status := status_of(error):
        return status < 500 and status not in (408, 425, 429)
    return isinstance(error, _LASTING) or is_denied(error) or type(error).__name__ == "TooManyRedirects"


def wait_asked(error: BaseException) -> float:
    """The seconds that the server asks to be left alone for: in `Retry-After`, or as the Hub does in `RateLimit`."""
    headers = getattr(error, "headers", None) or getattr(getattr(error, "response", None), "headers", None) or {}
    asked, seconds = headers.get("Retry-After", "").strip(), 0.0
    if re.fullmatch(r"[0-9]+(\.[0-9]*)?", asked):
        seconds = float(asked)
    elif asked:
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            seconds = _moment(asked) - (_moment(headers["Date"]) if "Date" in headers else time.time())
    elif status_of(error) == 429 and (match := re.search(r"\bt=([0-9]+)", headers.get("RateLimit", ""))):
        seconds = float(match[1])
    return min(max(seconds, 0.0), _LONGEST_WAIT)


def _moment(date: str) -> float:
    return email.utils.mktime_tz(email.utils.parsedate_tz(date))  # type: ignore[arg-type]
