"""Installed header trees, CuPy's and the toolkit's: too large to scan for each kernel, so identified whole."""

import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import msgpack

from kernelcache.compilers.nvrtc.text import scan
from kernelcache.entries.key import digest
from kernelcache.settings.folder import Folder
from kernelcache.storage.local.memo_files import remembered
from kernelcache.support.imports import late

if TYPE_CHECKING:
    import base64
    import hashlib
else:
    base64 = late("base64")
    hashlib = late("hashlib")

# No kernel includes NVRTC's own API, and without it a machine that has no NVRTC has the same tree.
NOT_IDENTIFIED = "nvrtc.h"
_CUPY_HEADERS = "/cupy/_core/include"
# Where wheels, conda and NVIDIA's installers put them. A copy anywhere else may have the user's own headers mixed in.
_TOOLKIT_PLACE = re.compile(r"/(?:nvidia/[^/]+|targets/[^/]+|cuda(?:[-/][0-9.]+)?)/include$", re.IGNORECASE)
_TOOLKIT_MARKS = ("cuda_fp16.h", "cuda_runtime_api.h", "vector_types.h")
_WHEEL_HEADERS = ("nvidia/cu13/include", "nvidia/cuda_runtime/include")


class Tree(NamedTuple):
    """An installed folder of headers, which is identified whole."""

    # "cupy" or "cuda".
    kind: str
    root: str


class Wants(NamedTuple):
    """The names that a tree's own headers may include."""

    searched: frozenset[str]
    # Those whose meaning depends on the file that includes them.
    relative: frozenset[str]


# Size, modification time and change time. No program can set the last one back.
Stamp = tuple[int, int, int]

# For each tree: a digest of its stamps, and its identity.
_identities: dict[Tree, tuple[str, str]] = {}


@cache
def tree_of(folder: str) -> Tree | None:
    """The tree that holds this folder, whose links must have been resolved."""
    before, marker, _ = f"{folder}/".partition(f"{_CUPY_HEADERS}/")
    if marker:
        return Tree("cupy", before + _CUPY_HEADERS)
    if _TOOLKIT_PLACE.search(folder) and all(os.path.isfile(f"{folder}/{name}") for name in _TOOLKIT_MARKS):
        return Tree("cuda", folder)
    parent = os.path.dirname(folder)
    return tree_of(parent) if "/include/" in folder else None


def installed_trees(kind: str) -> Iterator[Tree]:
    """This environment's trees of one kind, the likeliest first. It imports nothing."""
    if kind == "cupy":
        spec = importlib.util.find_spec("cupy")
        folders = [os.path.join(os.path.dirname(spec.origin), "_core/include")] if spec and spec.origin else []
    else:
        roots = (*map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")), "/usr/local/cuda", "/opt/cuda")
        folders = [os.path.join(site, name) for site in sys.path if isinstance(site, str) for name in _WHEEL_HEADERS]
        folders += [f"{sys.prefix}/targets/{machine}-linux/include" for machine in ("x86_64", "sbsa")]
        folders += [os.path.join(root, "include") for root in roots if root]
    for folder in folders:
        if os.path.isdir(folder) and (tree := tree_of(os.path.realpath(folder))):
            yield tree


def identity(tree: Tree, folder: Folder | None) -> str:
    """A digest of every file's name and content. Once per process, it checks that no file has changed."""
    if (known := _identities.get(tree)) is None:
        files = _stamps(tree.root)
        stamped = _digest_of(files)
        known = _identities[tree] = (
            stamped,
            remembered(folder, (tree.root, stamped), lambda: _content_digest(tree, files)),
        )
    return known[1]


def still_has(root: str, expected: str) -> bool:
    """For after a compile, which read the tree's files as they are now and not as they were when identified."""
    tree = tree_of(root)
    try:
        if tree and _identities.get(tree) == (_digest_of(_stamps(root)), expected):
            return True
    except OSError:
        pass
    _identities.clear()
    wants.cache_clear()
    return False


def _digest_of(files: dict[str, Stamp]) -> str:
    return digest(msgpack.packb(files, unicode_errors="surrogateescape"))


def _content_digest(tree: Tree, files: dict[str, Stamp]) -> str:
    """In the terms of a wheel's RECORD, so that a new environment need not read its thousands of files."""
    hashes = _recorded_hashes(tree, files)
    for name in files.keys() - hashes.keys():
        with open(f"{tree.root}/{name}", "rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").digest()
        hashes[name] = base64.urlsafe_b64encode(sha256).decode().rstrip("=")
    return digest(os.fsencode("\n".join([f"{name},{hashes[name]}" for name in sorted(hashes)])))


@cache
def wants(tree: Tree, folder: Folder | None) -> Wants:
    """Finds the names that a tree's own headers may include. The result is remembered in `folder`."""

    def scan_all() -> str:
        searched, relative = set[str](), set[str]()
        for name in _stamps(tree.root):
            # A computed include, as Thrust has, names one of the tree's own files.
            parts = name.split("/")
            searched.update("/".join(parts[start:]) for start in range(len(parts) - 1))
            with open(f"{tree.root}/{name}", "rb") as file:
                for reference in scan.__wrapped__(file.read()).references:
                    wanted = os.fsdecode(reference.name)
                    beside = reference.quoted and os.path.isfile(os.path.join(tree.root, *parts[:-1], wanted))
                    (relative if beside else searched).add(wanted)
        return "\n\n".join("\n".join(sorted(filter(str.isprintable, names - {""}))) for names in (searched, relative))

    searched, _, relative = remembered(folder, ("wants", identity(tree, folder)), scan_all).partition("\n\n")
    return Wants(frozenset(searched.split("\n")), frozenset(relative.split("\n")))


def _stamps(root: str) -> dict[str, Stamp]:
    """Follows links, as environments made of links to a package store have them for every file."""
    files, pending, seen = dict[str, Stamp](), [""], set[str]()
    while pending:
        prefix = pending.pop()
        descriptor = os.open(f"{root}/{prefix}", os.O_RDONLY | os.O_DIRECTORY)
        try:
            for item in os.scandir(descriptor):
                name = prefix + item.name
                if item.is_file():
                    status = item.stat()
                    files[name] = status.st_size, status.st_mtime_ns, status.st_ctime_ns
                elif item.is_dir() and item.name != "__pycache__":
                    if item.is_symlink():
                        if (target := os.path.realpath(f"{root}/{name}")) in seen:
                            continue
                        seen.add(target)
                    pending.append(name + "/")
        finally:
            os.close(descriptor)
    files.pop(NOT_IDENTIFIED, None)
    return files


def _recorded_hashes(tree: Tree, files: dict[str, Stamp]) -> dict[str, str]:
    """What the installer wrote down, for the files that have not been touched since."""
    site, package = tree.root, ("cupy" if tree.kind == "cupy" else "nvidia")
    for _ in range(3):
        site = os.path.dirname(site)
    prefix, hashes = tree.root[len(site) + 1 :] + "/", {}
    if not prefix.startswith(package + "/"):
        return {}
    for distribution in os.listdir(site):
        if distribution.startswith(package) and distribution.endswith(".dist-info"):
            with suppress(OSError, ValueError), open(f"{site}/{distribution}/RECORD", encoding="utf-8") as record:
                written = os.fstat(record.fileno())
                modified, changed = written.st_mtime_ns, written.st_ctime_ns
                for name, sha256, size in re.findall(
                    f"\n{re.escape(prefix)}([^,]*),sha256=([^,]*),([0-9]+)", "\n" + record.read()
                ):
                    stamp = files.get(name)
                    if stamp and stamp[0] == int(size) and stamp[1] <= modified and stamp[2] <= changed:
                        hashes[name] = sha256
    return hashes
