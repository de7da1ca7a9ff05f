"""Listing remote folders. fsspec's `find` and `glob` pass over a folder that fails to list, and lose its files."""

import fnmatch
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING
from urllib.parse import unquote

from pipeflow_operators.storage.paths import Linked, is_junk, is_web, join, split_tail

if TYPE_CHECKING:
    from pipeflow_operators.storage.storage import Storage

_FLAT = ("s3://", "s3a://", "gs://", "gcs://", "hf://", "az://", "abfs://", "abfss://")  # one listing gives all depths


def files_below(storage: "Storage", root: str, pattern: str = "**") -> list[str]:
    """The sorted relative names of the files that match a glob, without hidden ones."""
    from fsspec.utils import glob_translate

    steps, matches = pattern.split("/"), re.compile(glob_translate(pattern)).match

    def visit(folder: str) -> list[str]:
        at_once = root.startswith(_FLAT) and steps[folder.count("/")] == "**"
        return contents(storage, root, folder, at_once)

    files: set[str] = set()
    seen, level = {""}, [""]
    while level:
        names = [name for found in storage.each(visit, level, [root]) for name in found]
        files.update(name for name in names if not name.endswith("/") and matches(name))
        level = sorted({name for name in names if name.endswith("/") and _may_hold(name, steps)} - seen)
        seen.update(level)
    return sorted(files, key=lambda name: name.split("/"))


def contents(storage: "Storage", root: str, folder: str = "", at_once: bool = False) -> list[str]:
    """A folder's files and sub-folders, which end with a slash, or `at_once` its files at any depth; from `root`."""
    url, remote = join(root, folder), storage.remote
    names: list[str]
    try:
        if remote.web(url):
            above = folder.link if isinstance(folder, Linked) else ""
            names = [Linked.to(above + link) for link in remote.wait_for(url, remote.links)]
        else:
            prefix = (remote.locate(url)[1].rstrip("/") + "/").lstrip("/")
            if at_once:
                paths = [path for path in remote.ask("find", url) if not path.endswith("/")]
            else:
                listed = remote.ask("ls", url, detail=True)
                paths = [e["name"].rstrip("/") + "/" if e["type"] == "directory" else e["name"] for e in listed]
            inside = (path.lstrip("/") for path in paths)
            names = [folder + path.removeprefix(prefix) for path in inside if path.startswith(prefix)]
    except FileNotFoundError:
        if folder:
            raise
        return []
    return [name for name in names if name != folder and not any(map(is_junk, name.split("/")))]


def split_glob(pattern: str) -> tuple[str, str]:
    """The folder above a URL's first wildcard, and the pattern within that."""
    head, tail = split_tail(pattern)
    start = head.index("/", head.index("//") + 2) if is_web(head) else 0  # an IPv6 host has brackets
    root = head[: head.rindex("/", 0, start + len(re.split(r"[*?\[]", head[start:])[0])) + 1]
    return root + tail, unquote(head[len(root) :]) if is_web(head) else head[len(root) :]


def _may_hold(folder: str, steps: Sequence[str]) -> bool:
    for name, step in zip(names := folder.split("/")[:-1], steps, strict=False):
        if step == "**":
            return True
        if not fnmatch.fnmatchcase(name, step):
            return False
    return len(names) < len(steps)
