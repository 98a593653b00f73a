"""The key of a library that Inductor builds from C++. Torch's own has absolute paths, and a literal -march=native."""

import os
import shlex
import shutil
import sys
import sysconfig
from functools import cache
from pathlib import Path
from typing import Any

import torch

from kernelcache.compilers.cc import compiler, toolchain
from kernelcache.entries.key import Key, digest
from kernelcache.errors import Cause, Uncacheable
from kernelcache.headers.lexer import gnu_text, includes_anywhere
from kernelcache.integrations.inductor.torch_state import ADAPTER, is_caching_disabled, setting

# They change which headers and libraries the compiler finds, or how it compiles.
_HEADER_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH")
_VARIABLES = (*_HEADER_VARIABLES, "GCC_EXEC_PREFIX", "COMPILER_PATH", "CCC_OVERRIDE_OPTIONS")
_USERS_FLAGS = ("cpp.extra_cflags", "cpp.extra_ldflags")
_TORCH_FOLDER = os.path.dirname(torch.__file__)


def key_of(builders: list[Any]) -> Key:
    """Makes the key of what these CppBuilders make, one after the other. Raises Uncacheable."""
    if is_caching_disabled():
        raise Uncacheable("torch's caches are turned off", Cause.TURNED_OFF)
    if flags := next((name for name in _USERS_FLAGS if setting(f"_inductor.config.{name}")), None):
        raise Uncacheable(f"the flags in {flags} may name files")
    made = {builder.get_target_file_path(): f"$OUTPUT{number}" for number, builder in enumerate(builders)}
    sources = [path for builder in builders for path in shlex.split(builder._sources_args) if path not in made]
    names = made | {path: f"$SOURCE{number}" for number, path in enumerate(sources)}
    source = "\n".join(Path(path).read_text() for path in sources)
    included = _names_in(source.encode())
    if outside := next((name for name in included if name.startswith(("/", "../"))), None):
        raise Uncacheable(f"its source includes {outside}")
    words = [word for builder in builders for word in _words_of(builder, names)]
    command = (os.path.abspath(shutil.which(builders[0]._compiler) or builders[0]._compiler),)
    parts = {
        "source": source,
        "options": "\n".join(words),
        "headers": _digest_of_headers(frozenset(included), _header_folders()),
        "torch": f"{torch.__version__} {torch.version.git_version}",
        "python": sysconfig.get_config_var("SOABI"),
        "environment": "\n".join(f"{name}={_portable(os.environ[name])}" for name in _VARIABLES if name in os.environ),
    }
    if native := next((word for word in words if word.endswith("=native")), None):
        parts["cpu"] = _native_features(command, native)
    return Key(parts, toolchain=toolchain.identity_of(command, ADAPTER.cache.folder))


def _header_folders() -> tuple[str, ...]:
    """Lists where the headers are that the compiler's identity does not stand for."""
    added = (
        folder for name in _HEADER_VARIABLES if name in os.environ for folder in os.environ[name].split(os.pathsep)
    )
    return f"{_TORCH_FOLDER}/include", f"{_TORCH_FOLDER}/include/torch/csrc/api/include", *added


@cache
def _digest_of_headers(names: frozenset[str], folders: tuple[str, ...]) -> str:
    """Hashes the headers of these names, and all that they may include, whatever the conditions around that."""
    digests: dict[str, str] = {}
    waiting = [(name, "") for name in sorted(names)]
    tried = set(waiting)
    while waiting:
        name, beside = waiting.pop()
        for folder in (beside, *folders) if beside else folders:
            path = os.path.normpath(os.path.join(folder, name))
            if path not in digests and (header := _read_header(path)):
                digests[path], included = header
                place = os.path.dirname(path)
                new = [(each, place) for each in included if (each, place) not in tried]
                tried.update(new)
                waiting += new
    return digest("".join(digests.values()).encode())


@cache
def _read_header(path: str) -> tuple[str, list[str]] | None:
    """Returns a header's digest and the names that it includes, or None if there is no such file."""
    try:
        with open(path, "rb") as file:
            text = file.read()
    except OSError:
        return None
    return digest(text), _names_in(text)


def _names_in(text: bytes) -> list[str]:
    return [each.name for each in includes_anywhere(gnu_text(text))[0]]


def _words_of(builder: Any, names: dict[str, str]) -> list[str]:
    """Lists a command's arguments, with a name in place of each path that differs from node to node."""
    options = builder._build_option
    # Torch chose these, for its own headers, Python's and CUDA's.
    chosen = {f"-I{path}" for path in options.get_include_dirs()} | {
        f"-L{path}" for path in options.get_libraries_dirs()
    }
    line = builder.get_command_line().removeprefix(builder._compiler)
    if options.precompiled_header:
        # The source includes the same header.
        line = line.replace(f"-include {options.precompiled_header} ", "")
    words = []
    for word in shlex.split(line):
        if word in names:
            words.append(names[word])
        elif word in chosen or "/" not in word or f"{_TORCH_FOLDER}/" in word:
            words.append(_portable(word))
        else:
            raise Uncacheable(f"its options have {word}")
    return words


def _portable(text: str) -> str:
    for folder, name in ((_TORCH_FOLDER, "$TORCH"), (sys.prefix, "$ENVIRONMENT"), (sys.base_prefix, "$PYTHON")):
        text = text.replace(f"{folder}/", f"{name}/")
    return text


_native_features = cache(compiler.native_features)
