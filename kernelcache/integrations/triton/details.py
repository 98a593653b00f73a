"""The readable parts of a Triton compile, which `why`, `ls` and `show` use in place of Triton's digest."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

import triton
import triton.language as tl

from kernelcache.entries.index_row import MAX_INDEXED_PART
from kernelcache.integrations.triton.calls import Compile

# The options whose defaults follow from the target, and would only repeat that it differs.
_FROM_THE_TARGET = (
    "arch",
    "supported_fp8_dtypes",
    "deprecated_fp8_dot_operand_dtypes",
    "max_num_imprecise_acc_default",
)


def details_of(call: Compile, called: list[Any]) -> dict[str, str]:
    """Describes what Triton's digest is made from, but for the globals, and Triton itself, which is the toolchain."""
    function = getattr(call.src, "fn", None)
    if function is None:
        # A file of IR.
        details = dict(_in_pieces("source", call.src.src))
    else:
        details = function_details(function, called)
        details["signature"] = listed(_signature(call.src))
        details["constexprs"] = constexprs_of(call.src)
    return details | {
        "options": listed(_options(call)),
        "environment": listed(sorted(call.env_vars.items())),
        "target": target_name(call.target.backend, call.target.arch),
        "assembler": "".join(re.findall(r"\bV(\d+\.\d+\.\d+)", call.backend.hash())[:1]),
    }


def constexprs_of(source: Any) -> str:
    """Lists the constexpr arguments of a function's source."""
    return listed((_argument(source.fn, path), readable(value)) for path, value in sorted(source.constants.items()))


def function_details(function: Any, called: list[Any]) -> dict[str, str]:
    """Describes a function, and those that it calls."""
    details = dict(_in_pieces("source", function.src))
    # Triton hashes where each function starts, since the binary has line numbers.
    details["first line"] = str(function.starting_line_number)
    called = sorted(called, key=lambda each: (each.__name__, each.src))
    if called:
        details |= _in_pieces("called source", "\n".join(each.src for each in called))
        details["called first lines"] = listed((each.__name__, each.starting_line_number) for each in called)
    return details


def chosen_options(call: Compile) -> dict[str, Any]:
    """Returns the options that do not simply follow from the target."""
    given = vars(call.options)
    # Its default comes from the environment, and Triton 3.9 warns whoever relies on that.
    fusion = {name: given[name] for name in ("enable_fp_fusion",) if name in given}
    defaults = vars(call.backend.parse_options(dict(fusion)))
    # Triton hashes their text, in which 0 is not False.
    return {name: value for name, value in given.items() if repr(value) != repr(defaults.get(name))} | fusion


def target_name(backend: str, arch: object) -> str:
    """Returns kernelcache's name for one of Triton's targets."""
    return f"sm_{arch}" if backend == "cuda" else str(arch)


def is_jit_function(value: object) -> bool:
    """Whether a value was made by `triton.jit` or `triton.constexpr_function`."""
    return isinstance(value, getattr(triton.runtime.jit, "JITCallable", triton.JITFunction))


def readable(value: Any) -> str:
    """Writes a constexpr's value on one line."""
    if isinstance(value, tl.constexpr):
        return readable(value.value)
    if is_jit_function(value):
        return str(value.__name__)
    return str(value) if isinstance(value, tl.dtype) else " ".join(repr(value).splitlines())


def listed(pairs: Iterable[tuple[str, object]]) -> str:
    """Writes a line for each name and value, in the form that `why` shortens to `name old -> new`."""
    return "\n".join(f"{name}: {value}" for name, value in pairs)


def _argument(function: Any, path: tuple[int, ...]) -> str:
    """Names an argument, or an item of one that is a tuple."""
    return str(function.arg_names[path[0]]) + "".join(f"[{index}]" for index in path[1:])


def _signature(src: Any) -> Iterator[tuple[str, str]]:
    """Yields each argument's type, with what the kernel may assume of its value."""
    assumed: dict[str, list[str]] = {}
    for path, attributes in src.attrs.items():
        item = f"{_argument(src.fn, path)} " if len(path) > 1 else ""
        for attribute, value in attributes:
            text = f"divisible by {value}" if attribute == "tt.divisibility" else f"{attribute} {value}"
            assumed.setdefault(src.fn.arg_names[path[0]], []).append(item + text)
    for name, kind in src.signature.items():
        yield name, ", ".join([str(kind), *assumed.get(name, ())])


def _options(call: Compile) -> Iterator[tuple[str, str]]:
    chosen = chosen_options(call)
    for name, value in vars(call.options).items():
        if name == "extern_libs":
            # Triton hashes what these files hold, and not where they are.
            libraries = (f"{os.path.basename(path)} ({os.path.getsize(path):,} B)" for _, path in value or ())
            yield name, ", ".join(libraries)
        elif name in chosen or name not in _FROM_THE_TARGET:
            yield name, readable(value)


def _in_pieces(name: str, text: str) -> Iterator[tuple[str, str]]:
    """Splits a long text between lines, since the index that `why` reads has only a digest of a longer detail."""
    pieces: list[list[str]] = [[]]
    length = 0
    for line in text.rstrip("\n").split("\n"):
        if pieces[-1] and length + len(line) > MAX_INDEXED_PART:
            pieces.append([])
            length = 0
        pieces[-1].append(line)
        length += len(line) + 1
    for number, lines in enumerate(pieces, 1):
        yield name if number == 1 else f"{name}, part {number}", "\n".join(lines)
