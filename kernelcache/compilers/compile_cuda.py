"""compile_cuda: the cache for CUDA source that is written by hand."""

import os
import re
import shlex
from collections.abc import Iterable
from functools import partial
from typing import Any

from kernelcache.cache.cache import Cache
from kernelcache.cache.default import or_default
from kernelcache.compilers.nvrtc.job import query_for_source
from kernelcache.compilers.nvrtc.obtaining import FrozenCompileError, bypass, obtain_source
from kernelcache.compilers.nvrtc.options import parse_options
from kernelcache.compilers.nvrtc.snapshot import snapshot
from kernelcache.compilers.targets import is_cuda, resolve_target, stand_ins
from kernelcache.entries.entry import Entry
from kernelcache.errors import ArgumentError, Uncacheable
from kernelcache.headers.installed import installed_trees
from kernelcache.headers.source import Options, Source, clean, read_source
from kernelcache.support.job_signals import passed_on

ORIGIN = "cuda"
_KERNEL_NAME = re.compile(rb"__global__\b[^;{]*?\b(?!__)(\w+)\s*\(")


@passed_on
def compile_cuda(
    source: str | bytes | os.PathLike[str],
    *,
    name: str | None = None,
    options: str | Iterable[str | os.PathLike[str]] = (),
    name_expressions: str | Iterable[str] = (),
    target: str | None = None,
    cache: Cache | None = None,
) -> Entry:
    """Compiles CUDA source, given as text or as the Path of a file, to a cubin, or finds it in the cache.

    Its headers are part of the key, by content. With a target it needs no GPU; the default
    is the current device. `name` is a label for the command line.
    """
    cache = or_default(cache)
    path = os.path.expanduser(source) if isinstance(source, os.PathLike) else None
    text = _text_of(source, path)
    parsed = parse_options(_words("options", _split(options) if isinstance(options, str) else options))
    expressions = tuple(dict.fromkeys(_words("name_expressions", name_expressions)))
    asked, target = target, _target_of(target, parsed)
    others = () if parsed.architectures else stand_ins(asked, target)
    name = kernel_name(text, expressions) if name is None else name
    # NVRTC by itself does not know where cuda_fp16.h is.
    if toolkit := next(installed_trees("cuda"), None):
        parsed.include_dirs.extend([toolkit.root, os.path.join(toolkit.root, "cccl")])
    given = Source(text, path or "kernel.cu", parsed, expressions)
    wanted = query_for_source(target, cache.folder, name, ORIGIN)._replace(other_targets=others)
    freeze = partial(snapshot, text, given.folder, parsed, expressions, cache.folder)
    try:
        return obtain_source(cache, given, freeze, wanted).entry
    except FrozenCompileError:
        pass
    # From the real files, the error has their real names.
    return bypass(cache, given, wanted, Uncacheable("it compiles only from its real files")).entry


def kernel_name(source: bytes, name_expressions: tuple[str, ...]) -> str:
    """Picks a label: the first kernel that is asked for or defined."""
    if name_expressions:
        return min(name_expressions).partition("<")[0].strip("& ")
    match = _KERNEL_NAME.search(source)
    return match[1].decode() if match else "module"


def _text_of(source: object, path: str | None) -> bytes:
    if path is not None:
        try:
            return read_source(path)
        except OSError as error:
            raise ArgumentError(f"the source {path} cannot be read: {error.strerror}") from None
    if not isinstance(source, str | bytes):
        raise ArgumentError(f"the source must be text or a Path, not {type(source).__name__}")
    if isinstance(source, str) and re.fullmatch(r"[^\n;{#]*\.(?:cu|cuh|cpp|h)", source):
        raise ArgumentError(f"{source!r} would be compiled as text; to name a file, pass Path({source!r})")
    return clean(source.encode(errors="surrogateescape") if isinstance(source, str) else source, "the source")


def _split(options: str) -> list[str]:
    try:
        return shlex.split(options)
    except ValueError as error:
        raise ArgumentError(f"the options {options!r} cannot be split: {error}") from None


def _words(what: str, given: Any) -> list[str]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        given = [] if given is None else [given]
    words = [os.fspath(each) if isinstance(each, os.PathLike) else each for each in given]
    for word in words:
        if not isinstance(word, str) or "\0" in word:
            raise ArgumentError(f"{what} must be strings without NUL, not {word!r}")
    return words


def _target_of(target: str | None, options: Options) -> str:
    named = {resolve_target(each) for each in (*options.architectures, *([] if target is None else [target]))}
    if len(named) > 1:
        raise ArgumentError(f"the target and the options name different architectures: {', '.join(sorted(named))}")
    resolved = named.pop() if named else resolve_target("cuda")
    if not is_cuda(resolved):
        raise ArgumentError(f"CUDA source needs a GPU target such as sm_90, not {resolved}")
    return resolved
