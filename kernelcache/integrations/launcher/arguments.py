"""Reads a compiler's command line."""

import os
import re
import shlex
import subprocess
from collections.abc import Iterator
from typing import NamedTuple

from kernelcache.errors import Cause, Uncacheable
from kernelcache.integrations.launcher import depfile, options
from kernelcache.integrations.launcher.command import Command, Dependencies
from kernelcache.support.files import read_file
from kernelcache.support.limits import cause_of

# Of the response files of one command.
_MAX_RESPONSE_DEPTH, _MAX_RESPONSE_FILES, _MAX_RESPONSE_BYTES = 16, 1000, 4 << 20
_ABOUT_THE_DEPFILE = ("-MD", "-MMD", "-MF", "-MT", "-MQ", "-MP")
_LAUNCHERS = ("ccache", "sccache", "distcc", "icecc", "kernelcache-cc")
# Under each of these, the compiler writes a depfile of its own.
_VARIABLES_WITH_FILES = ("DEPENDENCIES_OUTPUT", "SUNPRO_DEPENDENCIES")
# A build tool's trial compile is a query. If strict mode failed it, the tool would take that for its answer.
_IN_A_CONFIGURE_TEST = re.compile(r"/CMakeFiles/(CMakeTmp|CMakeScratch)/|/meson-private/|/conftest\.c\w*$")


class _Item(NamedTuple):
    """An option with its value, or an input, whose `name` is empty."""

    name: str
    value: str
    # As it was typed.
    words: tuple[str, ...]


def name_in(words: list[str]) -> str:
    """Names a command by its source, or else by its program."""
    sources = (word for word in words[1:] if os.path.splitext(word)[1] in options.LANGUAGES)
    return os.path.basename(next(sources, words[0]))


def parse(words: list[str]) -> Command | None:
    """Returns what a command asks for, or None if it is a link or a query. Raises Uncacheable."""
    compiler, *arguments = words
    if os.path.basename(compiler) in _LAUNCHERS:
        return None
    is_nvcc = _is_nvcc(compiler)
    items = list(_items(arguments, is_nvcc))
    names = {item.name for item in items}
    values = {item.name: item.value for item in items}
    inputs = [item.value for item in items if not item.name]
    if names & options.NOT_COMPILING or not inputs:
        return None
    modes = names & options.OUTPUTS.keys() if is_nvcc else names & {"-c"}
    if not modes or "-S" in names:
        if "-x" in names or any(os.path.splitext(path)[1] in options.LANGUAGES for path in inputs):
            raise Uncacheable("it does not compile one source to one object, cubin, PTX or fatbin", Cause.UNSUPPORTED)
        return None
    if len(inputs) > 1 or len({options.OUTPUTS[mode] for mode in modes}) > 1:
        raise Uncacheable(
            f"it has more than one input or output: {' '.join([*sorted(modes), *inputs])}", Cause.UNSUPPORTED
        )
    if variable := next((name for name in _VARIABLES_WITH_FILES if name in os.environ), None):
        raise Uncacheable(f"{variable} is set", Cause.UNSUPPORTED)

    source = inputs[0]
    if _IN_A_CONFIGURE_TEST.search(os.path.abspath(source)) or _IN_A_CONFIGURE_TEST.search(f"{os.getcwd()}/"):
        return None
    stem = os.path.splitext(os.path.basename(source))[0]
    output = values.get("-o", stem + options.OUTPUTS[modes.pop()])
    for path in (source, output):
        if path == "-" or (os.path.exists(path) and not os.path.isfile(path)):
            raise Uncacheable(f"{path} is not a plain file", Cause.UNSUPPORTED)
    every = [*_from_variable("NVCC_PREPEND_FLAGS", is_nvcc), *items, *_from_variable("NVCC_APPEND_FLAGS", is_nvcc)]
    dependencies = _dependencies(items, output)
    for path in (output, *(dependencies[:1] if dependencies else ())):
        if not os.access(os.path.dirname(path) or ".", os.W_OK):
            raise Uncacheable(f"the folder of {path} cannot be written", Cause.UNSUPPORTED)
    passed = [
        each for item in every if item.name == "-Xcompiler" for each in _items(_host_arguments(item.value), False)
    ]
    maps = [(item.name, item.value.partition("=")[0]) for item in (*every, *passed) if item.name in options.PREFIX_MAPS]
    left_out = ("", "-o", *_ABOUT_THE_DEPFILE)
    return Command(
        compiler,
        is_nvcc,
        source,
        output,
        dependencies,
        arguments=[word for item in items if item.name not in _ABOUT_THE_DEPFILE for word in item.words],
        inputs=[word for item in items if item.name not in ("-o", *_ABOUT_THE_DEPFILE) for word in item.words],
        settings=[word for item in items if item.name not in (*left_out, *options.FORCED, "-t") for word in item.words],
        options=[line for item in every if item.name not in left_out for line in _key_lines(item)],
        forced=[item.value for item in every if item.name in options.FORCED],
        mapped=[old for _, old in maps],
        mapped_in_macros=[old for name, old in maps if name != "-fdebug-prefix-map"],
        is_relocatable=any(item.name == "-dc" or item[:2] == ("-rdc", "true") for item in every),
        language=_language(items, is_nvcc),
    )


class Steps(NamedTuple):
    """A command, taken apart so that each of its sources can be compiled alone."""

    sources: list[str]
    # The compiler and its options, for one source. They name neither that nor an output.
    compiling: list[str]
    # The output, or "" if the command goes on to link its objects.
    output: str


def steps_of(words: list[str]) -> Steps | None:
    """Takes a command apart, or returns None if that might change what it does. Raises Uncacheable."""
    compiler, *arguments = words
    is_nvcc = _is_nvcc(compiler)
    items = list(_items(arguments, is_nvcc))
    values = {item.name: item.value for item in items}
    sources = [item.value for item in items if not item.name and os.path.splitext(item.value)[1] in options.LANGUAGES]
    is_plain = values.keys().isdisjoint({"-x", "-S", *_ABOUT_THE_DEPFILE, *options.NOT_COMPILING})
    if not (is_plain and "-o" in values and sources and all(arguments.count(each) == 1 for each in sources)):
        return None
    links = values.keys().isdisjoint(options.OUTPUTS if is_nvcc else ["-c"])
    if not links and sum(not item.name for item in items) > 1:
        return None
    # clang warns of an option that only the link would use.
    left_out = ("", "-o", *(() if is_nvcc else ("-shared", "-L", "-l", "-Xlinker")))
    kept = [word for item in items if item.name not in left_out and item.name[:4] != "-Wl," for word in item.words]
    return Steps(sources, [compiler, *kept, *(["-c"] if links else [])], "" if links else values["-o"])


def _is_nvcc(compiler: str) -> bool:
    name = os.path.basename(compiler)
    if "nvcc" in name or re.search(r"(^|-)(gcc|g\+\+|cc|c\+\+|clang|clang\+\+)(-[\d.]+)?$", name):
        return "nvcc" in name
    try:
        # A wrapper script can have any name.
        asked = subprocess.run([compiler, "--version"], stdin=subprocess.DEVNULL, capture_output=True, check=False)
    except OSError:
        return False
    return b"Cuda compiler driver" in asked.stdout


def _items(words: list[str], is_nvcc: bool, depth: int = 0, sizes: list[int] | None = None) -> Iterator[_Item]:
    """Splits arguments into options and inputs, and puts the content of each response file in its place.

    `sizes` gathers those of the response files that have been read.
    """
    remaining, sizes = list(reversed(words)), [] if sizes is None else sizes
    while remaining:
        word = remaining.pop()
        if word.startswith("@"):
            yield from _items(_response_file(word[1:], depth, sizes), is_nvcc, depth + 1, sizes)
        elif word == "-" or not word.startswith("-"):
            yield _Item("", word, (word,))
        else:
            name, value = _split_nvcc(word) if is_nvcc else _split_gcc(word)
            if value is None and not remaining:
                raise Uncacheable(f"{word} lacks its value", Cause.UNSUPPORTED)
            item = (
                _Item(name, value, (word,))
                if value is not None
                else _Item(name, remaining[-1], (word, remaining.pop()))
            )
            if name == "-optf":
                for path in item.value.split(","):
                    yield from _items(_response_file(path, depth, sizes), is_nvcc, depth + 1, sizes)
            else:
                yield item


def _split_gcc(word: str) -> tuple[str, str | None]:
    """Returns an option's name and value. The value is None if it is the next argument."""
    name, equals, value = word.partition("=")
    if name in options.GCC_VALUED:
        return name, value if equals else None
    joined = next((name for name in options.GCC_JOINED if word.startswith(name)), None)
    if joined and not options.has_other_files(word):
        return joined, word.removeprefix(joined) or None
    return word, ""


def _split_nvcc(word: str) -> tuple[str, str | None]:
    name, equals, value = word.partition("=")
    name = options.NVCC_SHORT_NAMES.get(name) or (name[1:] if name.startswith("--") else name)
    if name in options.NVCC_VALUED or name in options.PREFIX_MAPS:
        return name, value if equals else None
    if re.fullmatch(r"-t\d+", word):
        return "-t", word[2:]
    # Several of its own options begin with -l.
    if word.startswith(options.NVCC_JOINED[:-1]):
        return word[:2], word[2:]
    return name + equals + value, ""


def _response_file(path: str, depth: int, sizes: list[int]) -> list[str]:
    if depth > _MAX_RESPONSE_DEPTH:
        raise Uncacheable(f"the response file {path} includes itself")
    try:
        # What is read from a pipe would be lost to the compiler.
        data = read_file(os.path.realpath(path), _MAX_RESPONSE_BYTES)
        sizes.append(len(data))
        if len(sizes) > _MAX_RESPONSE_FILES or sum(sizes) > _MAX_RESPONSE_BYTES:
            raise ValueError(f"with it, the command is over the limit of {_MAX_RESPONSE_FILES:,} files or 4 MiB")
        text = os.fsdecode(data)
        if text.startswith("\ufeff") or "\0" in text or re.search(r"""\\(?![ "\\])|'[^']*\\""", text):
            raise ValueError("each compiler reads its marks or backslashes in its own way")
        return shlex.split(text)
    except (OSError, ValueError) as error:
        raise Uncacheable(f"the response file {path} cannot be read: {cause_of(error)}") from None


def _from_variable(variable: str, is_nvcc: bool) -> list[_Item]:
    """Returns the options that nvcc takes from a variable."""
    try:
        items = list(_items(shlex.split(os.environ.get(variable, "")), is_nvcc)) if is_nvcc else []
    except ValueError as error:
        raise Uncacheable(f"{variable} cannot be read: {error}") from None
    changing = {"", "-o", "-x", *_ABOUT_THE_DEPFILE, *options.OUTPUTS, *options.NOT_COMPILING}
    if item := next((item for item in items if item.name in changing), None):
        raise Uncacheable(f"{variable} has {item.words[0]}", Cause.UNSUPPORTED)
    return items


def _key_lines(item: _Item) -> Iterator[str]:
    """Yields what stands for an option in the key. Raises Uncacheable if it reads or writes unknown files."""
    name, value = item.name, item.value
    if name in options.IGNORED or name.startswith("-Wl,"):
        return
    if name in options.FOLDERS and value != "-":
        yield name
    elif name in options.FORCED:
        if "," in value:
            raise Uncacheable(f"{name} {value} may name several files")
        # One that lies at that path is found there. Any other is searched for.
        yield f"{name} {os.path.basename(value)}" if os.path.isfile(value) else f"{name} <{value}>"
    elif name in options.PREFIX_MAPS:
        yield f"{name} ={value.partition('=')[2]}"
    elif name in ("-D", "-U"):
        yield f"{name}{value}".replace("\\", "\\\\").replace("\n", "\\n")
    elif name == "-Xcompiler":
        for passed in _items(_host_arguments(value), is_nvcc=False):
            if passed.name in (*_ABOUT_THE_DEPFILE, *options.FORCED, "-o") or "@" in value:
                raise Uncacheable(f"-Xcompiler {value} may read or write other files")
            yield from (f"{name} {line}" for line in _key_lines(passed))
    elif name in ("-v", "-v2", "-H", "-MG", "-odir") or (name == "-I" and value == "-"):
        raise Uncacheable(f"it has {item.words[0]}", Cause.UNSUPPORTED)
    else:
        line = f"{name} {value}".strip()
        options.check_unknown(line)
        yield line


def _host_arguments(value: str) -> list[str]:
    """Splits the value of -Xcompiler, which nvcc hands to a shell."""
    try:
        return shlex.split(re.sub(r"(?<!\\),", " ", value))
    except ValueError as error:
        raise Uncacheable(f"-Xcompiler {value} cannot be read: {error}") from None


def _language(items: list[_Item], is_nvcc: bool) -> str:
    at = next(at for at, item in enumerate(items) if not item.name)
    # gcc's -x is about the inputs after it.
    if not is_nvcc and any(item.name == "-x" for item in items[at:]):
        raise Uncacheable("it has -x after its source", Cause.UNSUPPORTED)
    named = [item.value for item in items if item.name == "-x"]
    language = named[-1] if named else options.LANGUAGES.get(os.path.splitext(items[at].value)[1], "")
    if language not in ("c", "c++", *(["cu"] if is_nvcc else [])):
        raise Uncacheable("its source is not C or C++, or CUDA for nvcc", Cause.UNSUPPORTED)
    return language


def _dependencies(items: list[_Item], output: str) -> Dependencies | None:
    about = [item for item in items if item.name in _ABOUT_THE_DEPFILE]
    values = {item.name: item.value for item in about}
    if not about:
        return None
    if len(values.keys() & {"-MD", "-MMD"}) != 1 or values.get("-MF") == "-":
        raise Uncacheable(f"its depfile's options are unusual: {' '.join(values)}", Cause.UNSUPPORTED)
    targets = [depfile.quoted(value) if name == "-MQ" else value for name, value, _ in about if name in ("-MT", "-MQ")]
    path = values.get("-MF", f"{os.path.splitext(output)[0]}.d")
    return Dependencies(path, targets or [depfile.quoted(output)], "-MD" in values, "-MP" in values)
