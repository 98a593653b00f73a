"""Program: CUDA source with all of its inputs and no path. It is compiled from this record alone."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from kernelcache.compilers.job import Built
from kernelcache.compilers.nvrtc.toolchain import Nvrtc
from kernelcache.entries.key import digest
from kernelcache.headers.freezing import PRE_INCLUDE, USER

RECIPE_KIND = "cuda"
RECIPE_VERSION = 1
# The same, with some of the headers in packs.
PACKED_RECIPE_VERSION = 2


class Program(NamedTuple):
    """CUDA source with the user's headers, the digests of the installed ones, and the options."""

    # Every include in it, and in the headers, names a key of `headers` or `links`, or else an installed header.
    source: bytes
    headers: Mapping[str, bytes]
    # Installed headers that were reached by a path of their own, not through `search`: [tree, path in it].
    links: Mapping[str, tuple[str, str]]
    # The include path: [tree, folder in it].
    search: tuple[tuple[str, str], ...]
    # The digest of each installed tree, by a name that starts with its kind.
    trees: Mapping[str, str]
    options: tuple[str, ...]
    name_expressions: tuple[str, ...]

    def key_parts(self) -> dict[str, str]:
        """Returns the named parts that the program contributes to its key."""
        parts = source_parts(self.source, self.options, self.name_expressions)
        for name, text in self.headers.items():
            parts[f"header {name.removeprefix(USER)}" if name.startswith(USER) else f"alias {name}"] = digest(text)
        parts["include path"] = _lines([f"[{tree}]/{folder}" for tree, folder in self.search])
        return parts | {f"installed headers {name}": identity for name, identity in self.trees.items()}

    def texts(self) -> list[bytes]:
        """Lists its source and the user's headers."""
        return [self.source, *self.headers.values()]

    def compile(self, nvrtc: Nvrtc, target: str, roots: Mapping[str, str], more_options: tuple[str, ...] = ()) -> Built:
        """Compiles the program for `target`. `roots` says where each installed tree is on this machine."""
        headers = dict(self.headers)
        for name, (tree, path) in self.links.items():
            headers[name] = b'#include "%s"\n' % os.fsencode(os.path.join(roots[tree], path))
        options = [f"--include-path={os.path.normpath(os.path.join(roots[tree], path))}" for tree, path in self.search]
        if PRE_INCLUDE in headers:
            options.append(f"--pre-include={PRE_INCLUDE}")
        options += (*self.options, *more_options)
        return nvrtc.compile(self.source, tuple(options), target, headers, self.name_expressions)


def source_parts(source: bytes, options: Iterable[str], name_expressions: Iterable[str]) -> dict[str, str]:
    """Returns the key parts of CUDA source, but for its headers."""
    # The order of the name expressions changes only the order of the functions in the cubin.
    return {"source": digest(source), "options": _lines(options), "name expressions": _lines(sorted(name_expressions))}


def from_recipe(data: Mapping[str, Any]) -> Program:
    """Rebuilds a Program from its `_asdict()`. Malformed data raises KeyError, TypeError or ValueError."""
    return Program(
        _typed(data["source"], bytes),
        {_typed(name, str): _typed(text, bytes) for name, text in dict(data["headers"]).items()},
        {name: (tree, path) for name, (tree, path) in dict(data["links"]).items()},
        tuple((tree, folder) for tree, folder in data["search"]),
        {_typed(name, str): _typed(identity, str) for name, identity in dict(data["trees"]).items()},
        tuple(_typed(option, str) for option in data["options"]),
        tuple(_typed(expression, str) for expression in data["name_expressions"]),
    )


def sources_in(data: Mapping[str, Any]) -> dict[str, bytes]:
    """Returns a recipe's source, and those of its headers that are not in packs, by name."""
    texts = {"kernel.cu": data["source"], **data["headers"]}
    return {_typed(name, str): _typed(text, bytes) for name, text in texts.items()}


def _typed(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{value!r:.40} is not {kind.__name__}")
    return value


def _lines(items: Iterable[str]) -> str:
    return "\n".join([item.replace("\\", "\\\\").replace("\n", "\\n") for item in items])
