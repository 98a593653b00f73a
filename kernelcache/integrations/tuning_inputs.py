"""Describes what an autotuner's benchmark is given, as text that is the same on every node.

The adapters for Helion and FlashInfer share it. Each function raises Uncacheable for an input that cannot be known.
"""

import base64
import csv
import dataclasses
import enum
import glob
import hashlib
import os
import re
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch

from kernelcache.entries.key import digest
from kernelcache.errors import Cause, Uncacheable
from kernelcache.integrations.inductor.proof.captured import PLAIN, Describer
from kernelcache.support.imports import import_now
from kernelcache.support.log import inform

# A name stands for their code, since their versions are in the key.
_LIBRARIES = ("torch", "triton", "helion", "flashinfer", "tvm_ffi", "cutlass", "cudnn")
# Their parts that reach other ranks, or run code that another package has registered.
_WAYS_OUT = re.compile(
    r"torch\.(distributed|_C\._distributed|_?ops)|flashinfer\.(comm|moe_ep)|helion\._dist|tvm_ffi|cutlass"
)
# Kernels choose their loads by a pointer's alignment, up to this many bytes.
_ALIGNMENT = 16


def text_of(value: Any) -> str:
    """Describes data in full, a tensor without its elements, and a library's other objects by name."""
    if type(value) in PLAIN:
        return repr(value)
    if text := _text_of_torchs(value):
        return text
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(text_of, value))}]"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(text_of, value)))}}}"
    if isinstance(value, Mapping):
        return f"{{{', '.join(sorted(f'{text_of(name)}: {text_of(each)}' for name, each in value.items()))}}}"
    if not _is_a_librarys(value):
        return text_of_code(value)
    if isinstance(value, type | FunctionType):
        return value.__qualname__
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if dataclasses.is_dataclass(value):
        return type(value).__name__ + text_of(
            {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
        )
    return type(value).__name__


def text_of_code(value: Any) -> str:
    """Describes the job's own function or object by all that it can reach, none of which may wait for another rank."""
    return Describer(_is_a_librarys, _special).text_of(value)


def lines_of(values: Iterable[tuple[object, Any]]) -> str:
    """Gives each named value a line, so that `why` can show the one that has changed."""
    return "\n".join(f"{name}: {text_of(value)}" for name, value in values)


def variables(prefix: str, harmless: re.Pattern[str]) -> str:
    """Lists a library's variables, but for those whose name after the prefix is `harmless`."""
    own = sorted((name, value) for name, value in os.environ.items() if name.startswith(prefix))
    return lines_of((name, value) for name, value in own if not harmless.fullmatch(name.removeprefix(prefix)))


def checked_kernel(kernel: Any) -> str:
    """Describes a Triton function, which must not be able to wait for another rank."""
    if doubt := import_now("kernelcache.integrations.triton.local_kernels").doubt_about(kernel, []):
        raise Uncacheable(f"its kernel has {doubt}, with which it may wait for another rank", Cause.COLLECTIVE)
    read = import_now("kernelcache.integrations.triton.globals_read").globals_of(kernel)
    return f"{kernel.__name__} {digest(repr((kernel.cache_key, read.parts())).encode())}"


@cache
def build_of(package: str) -> str:
    """Returns a digest of a package's files. For each that is as it was installed, the installer's hash is used."""
    root = os.path.dirname(sys.modules[package].__file__ or "")
    site, recorded, hashes = os.path.dirname(root), dict[str, tuple[str, str, int]](), []
    for record in glob.glob(f"{glob.escape(site)}/{package}*.dist-info/RECORD"):
        written = os.stat(record).st_mtime_ns
        rows = csv.reader(Path(record).read_text(encoding="utf-8").splitlines())
        recorded |= {row[0]: (row[1], row[2], written) for row in rows if len(row) == 3}
    for folder, inner, files in os.walk(root, followlinks=True):
        inner[:] = [name for name in inner if name != "__pycache__" and not name.startswith(".")]
        for path in filter(os.path.isfile, (f"{folder}/{name}" for name in files)):
            name, status = path[len(site) + 1 :], os.stat(path)
            known, size, written = recorded.get(name, ("", "", 0))
            if not (known and size == str(status.st_size) and status.st_mtime_ns <= written):
                content = hashlib.sha256(Path(path).read_bytes()).digest()
                known = f"sha256={base64.urlsafe_b64encode(content).decode().rstrip('=')}"
            hashes.append(f"{name} {known}")
    return digest(os.fsencode("\n".join(sorted(hashes))))


def say_not_shared(name: str, reason: Uncacheable) -> None:
    """Logs why a tuning is left to its library. The time that it takes is in the summary."""
    inform(lambda: f"The tuning of {name} is not shared: {reason}.")


def _text_of_torchs(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        # A subclass can make any method a collective.
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided:
            raise Uncacheable(f"it is given a {type(value).__name__} that is not a plain tensor")
        offset = f" at {rest}" if (rest := value.data_ptr() % _ALIGNMENT) else ""
        return f"{value.device.type} {value.dtype}{list(value.shape)} by {list(value.stride())}{offset}"
    if isinstance(value, torch.device):
        return str(value.type)
    return str(value) if isinstance(value, torch.dtype) else ""


def _special(value: Any) -> str | None:
    if _WAYS_OUT.match(home := _home_of(value)):
        raise Uncacheable(f"it uses {home}, which may run anything or wait for another rank", Cause.COLLECTIVE)
    if type(value).__name__ == "JITFunction" and _is_a_librarys(value):
        return checked_kernel(value)
    # Such as `triton.cdiv`.
    if type(value).__name__ == "ConstexprFunction" and _is_a_librarys(value):
        return text_of_code(value.fn)
    return _text_of_torchs(value) or None


def _home_of(value: Any) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, FunctionType):
        # `functools.wraps` copies `__module__`.
        return str(value.__globals__.get("__name__", ""))
    is_named = isinstance(value, type) or type(value) is type(len)
    return str((value if is_named else type(value)).__module__ or "")


def _is_a_librarys(value: Any) -> bool:
    return _home_of(value).partition(".")[0] in _LIBRARIES
