"""Installed header trees, CuPy's and the toolkit's: too large to scan for each kernel, so identified whole."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import msgpack

from kernelcache.entries.key import bare_digest, digest
from kernelcache.settings.folder import Folder
from kernelcache.storage.local import memo_files
from kernelcache.storage.local.memo_files import remembered
from kernelcache.support.imports import late

if TYPE_CHECKING:
    import base64
    import hashlib
    from importlib import util as import_tools

    from kernelcache.headers import lexer
else:
    base64 = late("base64")
    hashlib = late("hashlib")
    import_tools = late("importlib.util")
    lexer = late("kernelcache.headers.lexer")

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


class _Survey(NamedTuple):
    """A tree as it was when all of its files were last looked at."""

    identity: str
    # The hash of each stamp, which is far quicker to load than the stamp.
    files: dict[str, int]
    # A folder's stamp changes when a file in it is added, removed or renamed.
    folders: dict[str, int]
    # Whether this process made the survey itself, and has seen no change since.
    is_fresh: bool


_identities: dict[Tree, _Survey] = {}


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
        spec = import_tools.find_spec("cupy")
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
    known = _identities.get(tree)
    if known is None or not known.is_fresh:
        folders: dict[str, Stamp] = {}
        files = _stamps(tree.root, folders)
        content = remembered(folder, (tree.root, _digest_of(files)), lambda: _content_digest(tree, files))
        survey = _identities[tree] = _Survey(content, _hashed(files), _hashed(folders), True)
        if known and known.identity != content:
            wants.cache_clear()
        if folder and (known is None or known[:3] != survey[:3]):
            tables = [(os.fsencode("\0".join(each)), list(each.values())) for each in (survey.files, survey.folders)]
            packed = msgpack.packb([content, *tables])
            memo_files.write(folder, memo_files.TOOLCHAINS, _survey_name(tree), packed)
        return content
    return known.identity


def presumed_identity(tree: Tree, folder: Folder | None) -> str:
    """Returns the identity that a tree last had on this machine, if no file has been added or removed since.

    Files may have been edited, so whoever relies on it must `confirm` those that matter.
    """
    if known := _identities.get(tree) or _last_survey(tree, folder):
        return _identities.setdefault(tree, known).identity
    return identity(tree, folder)


def confirm(root: str, presumed: str, names: frozenset[str] | None, folder: Folder | None) -> bool:
    """Whether the named files of a tree, or with None all of them, are as they were under its presumed identity."""
    tree = tree_of(root)
    assert tree is not None
    known = _identities.get(tree)
    if known and names is not None and known.identity == presumed:
        if not names or _are_unchanged(root, {name: known.files.get(name, 0) for name in names}):
            return True
        _identities[tree] = known._replace(is_fresh=False)
    return identity(tree, folder) == presumed


def still_has(root: str, expected: str) -> bool:
    """Whether a tree still has this identity. Ask after a compile, which reads the files as they are then."""
    tree = tree_of(root)
    with suppress(OSError):
        known = _identities.get(tree) if tree else None
        if known and (known.identity, known.files) == (expected, _hashed(_stamps(root))):
            return True
    _identities.clear()
    wants.cache_clear()
    return False


def _survey_name(tree: Tree) -> str:
    return bare_digest(os.fsencode(f"survey 1 of {tree.root}"))


def _last_survey(tree: Tree, folder: Folder | None) -> _Survey | None:
    packed = memo_files.read(folder, memo_files.TOOLCHAINS, _survey_name(tree)) if folder else None
    if packed is None:
        return None
    content, *tables = msgpack.unpackb(packed)
    files, folders = (dict(zip(os.fsdecode(names).split("\0"), hashes)) for names, hashes in tables)
    return _Survey(content, files, folders, False) if _are_unchanged(tree.root, folders) else None


def _are_unchanged(root: str, hashes: dict[str, int]) -> bool:
    try:
        descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            return all(hash(_stamp(os.stat(name or ".", dir_fd=descriptor))) == hashes[name] for name in hashes)
        finally:
            os.close(descriptor)
    except OSError:
        return False


def _hashed(stamps: dict[str, Stamp]) -> dict[str, int]:
    """Hashes each stamp.

    Python's hash of integers is the same in every process. Should a version change it, the tree is surveyed anew.
    """
    return {name: hash(stamp) for name, stamp in stamps.items()}


def _stamp(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _digest_of(files: dict[str, Stamp]) -> str:
    return digest(msgpack.packb(files, unicode_errors="surrogateescape"))


def _content_digest(tree: Tree, files: dict[str, Stamp]) -> str:
    """Hashes a tree in the terms of a wheel's RECORD, so that a new environment need not read its many files."""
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
                for reference in lexer.scan.__wrapped__(file.read()).references:
                    wanted = os.fsdecode(reference.name)
                    beside = reference.quoted and os.path.isfile(os.path.join(tree.root, *parts[:-1], wanted))
                    (relative if beside else searched).add(wanted)
        return "\n\n".join("\n".join(sorted(filter(str.isprintable, names - {""}))) for names in (searched, relative))

    # An edit since the presumed identity matters only if that header is read, and `confirm` then notices it.
    memo = memo_files.recall(folder, ("wants", presumed_identity(tree, folder)))
    if memo is None:
        memo = remembered(folder, ("wants", identity(tree, folder)), scan_all)
    searched, _, relative = memo.partition("\n\n")
    return Wants(frozenset(searched.split("\n")), frozenset(relative.split("\n")))


def _stamps(root: str, folders: dict[str, Stamp] | None = None) -> dict[str, Stamp]:
    """Returns the stamps of a tree's files, and adds those of its folders to `folders`.

    It follows links, as environments made of links to a package store have them for every file.
    """
    files, pending, seen = dict[str, Stamp](), [""], set[str]()
    while pending:
        prefix = pending.pop()
        descriptor = os.open(f"{root}/{prefix}", os.O_RDONLY | os.O_DIRECTORY)
        try:
            if folders is not None:
                folders[prefix] = _stamp(os.fstat(descriptor))
            for item in os.scandir(descriptor):
                name = prefix + item.name
                if item.is_file():
                    files[name] = _stamp(item.stat())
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
