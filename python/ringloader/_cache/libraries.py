"""The versions of the libraries that a dataset uses, and of those that they require.

`importlib.metadata` would take longer to say that than a cached epoch does.
"""

import functools
import glob
import os
import re
import sys
from collections.abc import Iterable

import xxhash

from .._inspect import program

_REQUIREMENT = re.compile(r"^Requires-Dist: *([\w.-]+)(?!.*\bextra *==)", re.MULTILINE)


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


def _text(*path: str) -> str:
    try:
        with open(os.path.join(*path), encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _installed() -> dict[str, str]:
    """The folder with the metadata of each distribution."""
    found: dict[str, str] = {}
    for folder in filter(os.path.isdir, sys.path):
        for entry in sorted(os.listdir(folder)) if os.access(folder, os.R_OK) else ():
            if entry.endswith((".dist-info", ".egg-info")):
                found.setdefault(_normal(entry.partition("-")[0]), os.path.join(folder, entry))
    return found


@functools.cache
def _requirements(folder: str) -> list[str]:
    return _REQUIREMENT.findall(_text(folder, "METADATA").partition("\n\n")[0])


@functools.cache
def _packages(folder: str) -> list[str]:
    return _text(folder, "top_level.txt").split()


def _build(folder: str) -> str:
    """A package that is installed from a folder, a repository or a file keeps its version number
    through any number of edits. Its list of files has their hashes."""
    is_direct = os.path.exists(os.path.join(folder, "direct_url.json"))
    if not is_direct or _text(folder, "INSTALLER").startswith("conda"):
        return ""
    return " " + xxhash.xxh3_64_hexdigest(_text(folder, "RECORD").encode())


def _hash_of_sources(package: str) -> str:
    hasher = xxhash.xxh3_64()
    for folder in filter(program.is_installed, sys.path):
        start = glob.escape(os.path.join(folder, package))
        for file in glob.glob(f"{start}.py") + sorted(
            glob.glob(f"{start}/**/*.py", recursive=True)
        ):
            hasher.update(_text(file).encode())
    return hasher.hexdigest()


def versions_of(packages: Iterable[str]) -> list[str]:
    """A line for each, and one for Python."""
    installed, names = _installed(), []
    lines = {f"{sys.platform} {sys.implementation.cache_tag}"}
    for package in set(packages) - sys.stdlib_module_names - {"ringloader"}:
        owners = [_normal(package)] if _normal(package) in installed else []
        owners = owners or [
            name for name, folder in installed.items() if package in _packages(folder)
        ]
        names += owners
        # A package that is imported by one run and not yet by another must give the same lines.
        version = program.attributes(sys.modules.get(package)).get("__version__")
        if isinstance(version, str) and not any(
            f"-{version}." in installed[name] for name in owners
        ):
            lines.add(f"{package} {version}")
        is_listed = any(os.path.exists(os.path.join(installed[name], "RECORD")) for name in owners)
        if not is_listed and (owners or not isinstance(version, str)):  # It was copied there.
            lines.add(f"{package} {_hash_of_sources(package)}")
    for name in names:  # It grows on the way.
        folder = installed.get(name)
        if folder and (line := os.path.basename(folder) + _build(folder)) not in lines:
            lines.add(line)
            names += map(_normal, _requirements(folder))
    return sorted(lines)
