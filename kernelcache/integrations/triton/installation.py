"""Remembers `triton_key()`, Triton's digest of its own files, for which each process would hash a 500 MB library.

The memo's key has the content of every Python file. For the library it has the hash that the installer wrote down,
so that a fresh node hits. Where that cannot be trusted, it has the file's stamps, and stays on this machine.
"""

import base64
import functools
import glob
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import triton
import xxhash

from kernelcache.entries.entry import MEMO
from kernelcache.entries.key import Key
from kernelcache.errors import Cause, Uncacheable
from kernelcache.integrations.triton import calls
from kernelcache.integrations.triton.origin import ADAPTER, TOOLCHAIN
from kernelcache.support.files import stamp_of

# Triton 3.4 has the function in the second.
_MODULE = triton.runtime.cache if hasattr(triton.runtime.cache, "triton_key") else triton.compiler.compiler
# The versions whose function is known to read nothing but the package's modules and this library.
_KNOWN_VERSIONS = re.compile(r"3\.[4-9]\.")
_LIBRARY = "_C/libtriton.so"


class _Files(NamedTuple):
    """What identifies Triton's files."""

    modules: str
    # The library's SHA-256 according to the wheel's RECORD, or "" if the file may have changed since.
    recorded_hash: str
    stamps: tuple[object, ...]


class _ChangedMeanwhile(Exception):
    """Triton's files changed while they were hashed."""


def install() -> None:
    """Replaces Triton's function with one that remembers. An unknown version keeps its own, which is only slower."""
    if not _KNOWN_VERSIONS.match(triton.__version__):
        return
    original = _MODULE.triton_key
    # If it has run, or another program has replaced it, its result may not be that of the files as they are now.
    if not hasattr(original, "cache_info") or original.cache_info().currsize:
        return

    @functools.cache
    @functools.wraps(original.__wrapped__)
    def remembering() -> str:
        with ADAPTER.guard(), suppress(_ChangedMeanwhile):
            return _recall(original.__wrapped__)
        return str(original())

    calls.rebind("triton_key", original, remembering)


def triton_key() -> str:
    """Returns Triton's digest of itself, wherever this version keeps the function."""
    return str(_MODULE.triton_key())


def _recall(compute: Callable[[], str]) -> str:
    root = os.path.dirname(os.path.abspath(triton.__file__))
    files = _identify(root)

    def compute_checked() -> str:
        result = compute()
        if _identify(root) != files:
            raise _ChangedMeanwhile
        return result

    def from_this_machine() -> str:
        return ADAPTER.local_memo(("triton_key", triton.__version__, root, files), compute_checked)

    def save(result: str) -> bytes:
        # The result spells out the library's true hash, so a wrong RECORD cannot mislead other nodes.
        if files.recorded_hash not in result:
            raise Uncacheable("the wheel's RECORD has another hash", Cause.NOT_STORABLE)
        return result.encode()

    if not files.recorded_hash:
        return from_this_machine()
    parts = {"triton": triton.__version__, "modules": files.modules, "library": files.recorded_hash}
    return ADAPTER.run(
        "triton_key",
        key=lambda: Key(parts, toolchain=TOOLCHAIN),
        build=from_this_machine,
        save=save,
        load=lambda entry: entry.binary.decode(),
        lock=False,
        role=MEMO,
    )


def _identify(root: str) -> _Files:
    hasher = xxhash.xxh3_128()
    for name in _module_files(root, ""):
        with open(f"{root}/{name}", "rb") as file:
            content = file.read()
        hasher.update(os.fsencode(f"{name} {len(content)}\n"))
        hasher.update(content)
    status = os.stat(f"{root}/{_LIBRARY}")
    return _Files(f"xxh3:{hasher.hexdigest()}", _recorded_hash(root, status), stamp_of(status))


def _module_files(root: str, package: str) -> Iterator[str]:
    """Lists the files of a package's modules, and those of the packages in it."""
    for item in sorted(os.scandir(f"{root}/{package}"), key=lambda item: item.name):
        if item.name.endswith((".py", ".pyc", ".so")) and item.is_file():
            # The other packages' libraries are large, and Triton's function does not look for modules there.
            if not item.name.endswith(".so") or package.startswith(("backends/", "compiler/", "language/")):
                yield package + item.name
        elif any(os.path.isfile(f"{item.path}/__init__.{suffix}") for suffix in ("py", "pyc")):
            yield from _module_files(root, f"{package}{item.name}/")


def _recorded_hash(root: str, library: os.stat_result) -> str:
    """Returns the hash that the installer wrote down, if one wheel has the library and nothing has touched it since."""
    found = []
    # PyTorch ships the same package as pytorch_triton.
    for path in glob.glob(f"{glob.escape(os.path.dirname(root))}/*triton*.dist-info/RECORD"):
        with suppress(OSError, ValueError), open(path, encoding="utf-8") as record:
            if row := re.search(rf"(?m)^triton/{re.escape(_LIBRARY)},sha256=([\w-]{{43}}),(\d+)", record.read()):
                written = os.fstat(record.fileno())
                is_older = library.st_mtime_ns <= written.st_mtime_ns and library.st_ctime_ns <= written.st_ctime_ns
                is_untouched = is_older and library.st_size == int(row[2])
                found.append(base64.urlsafe_b64decode(f"{row[1]}=").hex() if is_untouched else "")
    return found[0] if len(found) == 1 else ""
