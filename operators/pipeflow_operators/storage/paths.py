"""Local paths and URLs as text."""

import fnmatch
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias
from urllib.parse import quote, unquote

PathLike: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = PathLike | Iterable[PathLike]

_URL = re.compile(r"(?:\w+::)*[A-Za-z][\w+.-]*://")
_CREDENTIALS = re.compile(r"(?<=://)[^/\0]*@")
_QUERY = re.compile(r"(https?://[^?\0]*)\?[^\s\0'\"]*", re.IGNORECASE)
_TAIL = re.compile(r"(https?://[^?]*)(\?.*)|(\w+://.*?)(::\w+://.*)")
_MISREAD = re.compile(r"[#?]|%(?=[0-9A-Fa-f]{2})")  # in a name, by a web server
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{},]*(?:,[^{},]*)+))\}")
_SYSTEM_NAMES = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")


class Linked(str):
    """A name from a web folder's index page. `join` spells it as the page did, which is how saved states know it."""

    link: str

    @classmethod
    def to(cls, link: str) -> "Linked":
        name = cls(unquote(link, errors="surrogateescape"))
        name.link = link
        return name


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def is_web(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def host(url: str) -> str:
    """A URL's protocol and its server or bucket."""
    return "/".join(url.split("/", 3)[:3]) if is_url(url) else ""


def display(text: str) -> str:
    """A path, or a message with paths in it, without the passwords and signatures that URLs may hold."""
    return _QUERY.sub(r"\1", _CREDENTIALS.sub("", text)) if "://" in text else text


def absolute(path: PathLike) -> str:
    """A path that still means the same file after a change of directory."""
    path = os.fsdecode(path).removeprefix("file://")
    return path if is_url(path) else os.path.join(os.getcwd(), os.path.expanduser(path))


def join(folder: str, name: str) -> str:
    """`name` relative to `folder`, unless it is absolute or a URL. A signed folder passes its query on."""
    if name.startswith("/") or is_url(name):
        return name
    if "://" not in folder:
        return folder + name if folder.endswith("/") or not folder else f"{folder}/{name}"
    head, tail = split_tail(folder)
    if is_web(head):
        name = name.link if isinstance(name, Linked) else _MISREAD.sub(lambda match: quote(match[0]), name)
    return posixpath.join(head, name) + tail


def parent(path: str) -> str:
    head, tail = split_tail(path)
    return os.path.dirname(head) + tail


def split_tail(path: str) -> tuple[str, str]:
    """A path, and what must stay at its end: a web address's query, or the store that an archive is in."""
    match = _TAIL.fullmatch(path)
    return (match[1] or match[3], match[2] or match[4]) if match else (path, "")


def path_list(argument: str, values: Paths) -> tuple[str, ...]:
    """An argument that is one string or several, checked while tracing."""
    strings = tuple(map(os.fsdecode, [values] if isinstance(values, str | os.PathLike) else values))
    if not strings or not all(strings) or "\0" in "".join(strings):
        raise ValueError(f"{argument} must be one or more names, none empty or with a NUL character")
    return strings


def expand_braces(pattern: str) -> Iterator[str]:
    """As a shell does: `{08..11}` counts, keeping the width, and `{a,b}` gives each."""
    if not (match := _BRACES.search(pattern)):
        yield pattern
        return
    first, last, listed = match.groups()
    choices: Iterable[str]
    if listed is None:
        width = max(len(end) if end.startswith("0") else 0 for end in (first, last))
        step = 1 if int(first) <= int(last) else -1
        choices = (f"{number:0{width}}" for number in range(int(first), int(last) + step, step))
    else:
        choices = listed.split(",")
    for choice in choices:
        yield from expand_braces(pattern[: match.start()] + choice + pattern[match.end() :])


def matcher(patterns: Sequence[str], case_sensitive: bool = False) -> Callable[[str], object]:
    return re.compile("|".join(map(fnmatch.translate, patterns)), 0 if case_sensitive else re.IGNORECASE).match


def is_junk(name: str) -> bool:
    """Whether a file or folder is one that editors and operating systems leave behind."""
    return name.startswith(".") or name in _SYSTEM_NAMES


def entries(folder: str) -> list[os.DirEntry[str]]:
    """A local folder's contents in sorted order, without junk."""
    with os.scandir(folder) as found:
        return sorted((entry for entry in found if not is_junk(entry.name)), key=lambda entry: entry.name)


def files_under(folder: str, prefix: str = "", above: frozenset[str] = frozenset()) -> Iterator[str]:
    """The relative names of a local folder's files, at any depth."""
    if (real := os.path.realpath(folder)) in above:  # a link that loops back
        return
    for entry in entries(folder):
        if entry.is_dir():
            yield from files_under(entry.path, f"{prefix}{entry.name}/", above | {real})
        else:
            yield prefix + entry.name
