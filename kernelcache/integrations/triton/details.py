"""The readable parts of a Triton compile, which `why`, `ls` and `show` use in place of Triton's digest."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

import triton
import triton.language as tl

from kernelcache.entries.index_row import MAX_INDEXED_PART
from kernelcache.errors import NotRecognised

# The options whose defaults follow from the target, and would only repeat that it differs.
_FROM_THE_TARGET = (
    "arch",
    "supported_fp8_dtypes",
    "deprecated_fp8_dot_operand_dtypes",
    "max_num_imprecise_acc_default",
)
# A subclass of the manager, or a wrapper of one of its methods, comes between it and `triton.compile`.
_FRAMES_SEARCHED = 4


class Compile(NamedTuple):
    """What `triton.compile` has in hand when it looks a kernel up, under the names of its local variables."""

    src: Any
    options: Any
    env_vars: Mapping[str, str]
    target: Any
    backend: Any


def compile_under_way(frame: FrameType | None) -> Compile | None:
    """Finds the call of `triton.compile` at or just above a frame. Raises NotRecognised if its variables are others.

    A wrapper would not do: TRITON_CACHE_MANAGER imports this adapter from inside the first such call.
    """
    for _ in range(_FRAMES_SEARCHED):
        if frame is None:
            break
        if frame.f_code.co_name == "compile" and frame.f_globals.get("__name__") == "triton.compiler.compiler":
            variables = frame.f_locals
            if not all(name in variables for name in Compile._fields):
                raise NotRecognised(f"the compile function of Triton {triton.__version__} is not recognised")
            return Compile(*(variables[name] for name in Compile._fields))
        frame = frame.f_back
    return None


def details_of(call: Compile) -> dict[str, str]:
    """Describes what Triton's digest is made from, but for the globals, and Triton itself, which is the toolchain."""
    function = getattr(call.src, "fn", None)
    if function is None:
        # A file of IR.
        details = dict(_in_pieces("source", call.src.src))
    else:
        constants = sorted(call.src.constants.items())
        details = function_details(function, [value for _, value in constants])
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


def function_details(function: Any, constants: Iterable[object] = ()) -> dict[str, str]:
    """Describes a function, and those that it calls or is given as `constants`."""
    details = dict(_in_pieces("source", function.src))
    # Triton hashes where each function starts, since the binary has line numbers.
    details["first line"] = str(function.starting_line_number)
    called = sorted(called_by(function, constants), key=lambda each: (each.__name__, each.src))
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


def called_by(function: Any, constants: Iterable[object] = ()) -> list[Any]:
    """Finds the functions that a kernel can reach by name, other than Triton's own."""
    found: dict[int, Any] = {}
    pending: list[Any] = [function, *(value.value if isinstance(value, tl.constexpr) else value for value in constants)]
    while pending:
        each = pending.pop()
        if not is_jit_function(each) or id(each) in found:
            continue
        if each is not function and each.fn.__module__.partition(".")[0] == "triton":
            continue
        found[id(each)] = each
        pending += [value for _, value in _named_in(each.fn)]
    return [each for each in found.values() if each is not function]


def _named_in(function: Any) -> list[tuple[str, object]]:
    """Lists what a Python function's names may stand for: in its closure, its globals, and modules among those."""
    names = names_in(function.__code__)
    values = [
        (name, cell.cell_contents) for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ())
    ]
    values += [(name, function.__globals__[name]) for name in names if name in function.__globals__]
    modules: set[ModuleType] = set()
    # The list grows as modules are looked into.
    for _, value in values:
        if isinstance(value, ModuleType) and value not in modules and value.__name__.partition(".")[0] != "triton":
            modules.add(value)
            values += [(name, vars(value)[name]) for name in names if name in vars(value)]
    return values


def names_in(code: CodeType) -> list[str]:
    """Lists the globals and attributes that code names, in its comprehensions too."""
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in names_in(each))
    return [*code.co_names, *inner]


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
