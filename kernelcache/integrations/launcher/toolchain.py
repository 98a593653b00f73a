"""Asks a compiler what it would run and where it would search.

It is asked at every call, as nothing else can tell what lies behind a wrapper script, or what "native" means here.
"""

import os
import re
import subprocess
import time
from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import xxhash

from kernelcache.errors import Cause, Uncacheable
from kernelcache.integrations.launcher import options
from kernelcache.integrations.launcher.command import ORIGIN, Command
from kernelcache.support.files import find_program, stamp_of
from kernelcache.support.imports import late

if TYPE_CHECKING:
    from kernelcache.cache import adapter as kit
else:
    kit = late("kernelcache.cache.adapter")

# nvcc's dry run does not open its input.
_PROBE = "kernelcache_probe"
# A smaller program is hashed at every call.
_REMEMBERED_BYTES = 256 << 10
# A file that is newer may change again with no change of its times.
_SETTLED_SECONDS = 2
PATH_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
_TIMEOUT_SECONDS = 120
# Options of the programs behind a driver whose value, in the next argument, is a folder or a scratch file.
_BEFORE_A_PATH = frozenset(
    (*options.FOLDERS, "-o", "-dumpdir", "-dumpbase", "-iprefix", "-resource-dir", "-fdebug-compilation-dir")
)


class Toolchain(NamedTuple):
    """A compiler, as one command would drive it."""

    # Such as "nvcc 13.0.88, gcc 12.2.0".
    identity: str
    # The digest of each program, by its name.
    programs: dict[str, str]
    # The arguments of each program, with no path in them.
    commands: list[str]
    # The folders that are searched for headers, in order.
    search: list[str]
    # How many of the first are searched only for names in quotes.
    quoted_only: int
    # Those of `search` that do not hold system headers.
    user_folders: frozenset[str]
    # Those of `search` that an option or a variable names. The others are the compiler's own.
    given_folders: frozenset[str]
    # Those that would be searched if they were there.
    missing_folders: list[str]
    # The headers that are included before the source: by the command, by nvcc or by a wrapper script.
    forced: list[str]
    # Each macro that an option defines, as NAME or NAME=VALUE, by whichever way the option came.
    macros: list[str]
    # The name of each macro that an option undefines.
    undefined: list[str]
    # The command that prints the host's code, preprocessed. It is empty if no code for the host is made.
    preprocessor: list[str]
    has_gnu_assembler: bool


def probe(command: Command, meanwhile: Iterator[object]) -> Toolchain:
    """Asks a command's compiler about itself. Raises Uncacheable if it is unknown, or refuses the options.

    While it waits for each answer, it takes one step of `meanwhile`.
    """
    programs = [_located(command.compiler, None)]
    commands: list[list[str]] = []
    versions, forced, path = [], list(command.forced), None
    if command.is_nvcc:
        commands, variables = _nvcc_plan(command, meanwhile)
        path = variables["PATH"]
        programs += [f"{variables['_HERE_']}/nvcc", *(_located(words[0], path) for words in commands)]
        libraries = variables.get("NVVMIR_LIBRARY_DIR", "")
        programs += [f"{libraries}/{name}" for name in sorted(os.listdir(libraries))] if libraries else []
        host = next((words for words in commands if "-E" in words or "-c" in words), None)
        if host is None:
            raise Uncacheable("nvcc would run no host compiler", Cause.UNSUPPORTED)
        numbers = re.findall(r"-D__CUDACC_VER_(?:MAJOR|MINOR|BUILD)__=(\d+)", " ".join(host))
        versions.append(f"nvcc {'.'.join(numbers)}")
        asked = [_located(host[0], path), *_without_files(host[1:]), "-c"]
        preprocessor = _host_preprocessor(commands, command.source, path)
    else:
        asked = [command.compiler, *command.settings]
        preprocessor = [command.compiler, *command.inputs, "-E", "-w"]
    if "-x" not in asked:
        # g++ compiles a .c file as C++.
        is_cxx = command.language == "c++" or "++" in os.path.basename(asked[0])
        asked += ["-x", "c++" if is_cxx else "c"]

    report = _ask([*asked, "-v", "-w", "-o", os.devnull, "-"], meanwhile)
    version = re.search(r"^(?:.* )?(gcc|clang) version (\S+)", report, re.MULTILINE)
    lists = re.search(r'^#include "\.\.\." .*\n((?: .*\n)*)#include <\.\.\.> .*\n((?: .*\n)*)', report, re.MULTILINE)
    if not version or not lists:
        raise Uncacheable(f"{asked[0]} does not answer as gcc or clang does", Cause.UNSUPPORTED)
    quoted, others = ([line[1:] for line in text.splitlines()] for text in lists.groups())
    behind = _commands_in(report.replace(lists[0], ""))
    if not behind:
        raise Uncacheable(f"{asked[0]} does not say which programs it runs")
    for word in (word for words in behind for word in words[1:]):
        # Such as one that a wrapper script has added.
        if re.match(r"-f(profile-(arcs|use|generate)|test-coverage|plugin)|-gsplit-dwarf", word):
            raise Uncacheable(f"{word} may read or write other files")
    programs += [_located(name, path) for name in re.findall(r"^COLLECT_GCC=(.*)", report, re.MULTILINE)]
    programs += [_located(words[0], path) for words in behind]

    if version[1] == "clang":
        programs += _libraries_of(_located(behind[0][0], path), meanwhile)
    pairs = [pair for words in (*commands, *behind) for pair in pairwise(words)]
    forced += [name for before, name in pairs if before in options.FORCED]
    macros = [word.removeprefix("-D") for before, word in pairs if "-D" in (before, word[:2]) and word != "-D"]

    by_name: dict[str, str] = {}
    for program in dict.fromkeys(map(os.path.realpath, programs)):
        name = os.path.basename(program)
        by_name[name] = f"{by_name.get(name, '')} {_digest_of_program(program)}".strip()
    return Toolchain(
        ", ".join([*versions, " ".join(version.groups())]),
        by_name,
        list(dict.fromkeys(_without_paths(words) for words in (*commands, *behind))),
        quoted + others,
        len(quoted),
        frozenset(quoted) | _user_folders(asked, others),
        _given_folders([word for words in behind for word in words], quoted + others),
        re.findall(r'^ignoring nonexistent directory "(.*)"$', report, re.MULTILINE),
        list(dict.fromkeys(forced)),
        list(dict.fromkeys(macros)),
        [word.removeprefix("-U") for before, word in pairs if "-U" in (before, word[:2]) and word != "-U"],
        preprocessor,
        "GNU assembler version" in report,
    )


def _host_preprocessor(commands: list[list[str]], source: str, path: str | None) -> list[str]:
    """Picks from nvcc's commands the one that first reads the source for the host, and has it only preprocess."""
    if not any("-c" in words for words in commands):
        return []
    for program, *words in commands:
        is_for_device = "-E" in words and any(word.startswith("-D__CUDA_ARCH__=") for word in words)
        if {"-E", "-c"} & set(words) and not is_for_device and any(word.startswith(_PROBE) for word in words):
            kept = (word for before, word in pairwise(["", *words]) if "-o" not in (before, word))
            return [
                _located(program, path),
                *(source if word.startswith(_PROBE) else word for word in kept),
                "-E",
                "-w",
            ]
    raise Uncacheable("it is not known how nvcc would compile the host's code")


def _nvcc_plan(command: Command, meanwhile: Iterator[object]) -> tuple[list[list[str]], dict[str, str]]:
    """Returns the commands that nvcc would run, and the variables that it sets for them."""
    source = _PROBE + os.path.splitext(command.source)[1]
    variables, commands = {"PATH": os.environ.get("PATH", os.defpath)}, []
    for line in _ask([command.compiler, "--dryrun", *command.settings, source], meanwhile).splitlines():
        if assigned := re.fullmatch(r"#\$ (\w+)=(.*)", line):
            variables[assigned[1]] = assigned[2]
        elif line.startswith("#$ ") and not line.startswith(("#$ rm ", "#$ -- ")):
            program, *words = _split(line[3:])
            commands.append([re.sub(r"\$(\w+)", lambda name: variables.get(name[1], ""), program), *words])
    if "_HERE_" not in variables:
        raise Uncacheable(f"{command.compiler} does not answer as nvcc does", Cause.UNSUPPORTED)
    return commands, variables


def _ask(words: list[str], meanwhile: Iterator[object], **variables: str) -> str:
    environment = os.environ | {"LC_ALL": "C"} | variables
    try:
        with (
            _source() as source,
            subprocess.Popen(
                words, stdin=source, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment
            ) as process,
        ):
            try:
                next(meanwhile, None)
                answer, _ = process.communicate(timeout=_TIMEOUT_SECONDS)
            except BaseException:
                process.kill()
                raise
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Uncacheable(f"{words[0]} cannot be asked about itself: {error}") from None
    if process.returncode:
        raise Uncacheable(f"{words[0]} refuses its options", Cause.UNSUPPORTED)
    return os.fsdecode(answer)


def _source() -> BinaryIO:
    """Returns a pipe that already holds a whole source, so that the compiler need not wait for it."""
    reading, writing = os.pipe()
    with open(writing, "wb") as file:
        # Under -pedantic-errors, an empty file is an error.
        file.write(b"extern int probe;\n")
    return open(reading, "rb")


def _commands_in(report: str) -> list[list[str]]:
    """Finds the commands that a driver printed. gcc does not quote the path of a program."""
    commands = []
    for program, rest in re.findall(r"^ (\S.*?) (-.*)$", report, re.MULTILINE):
        commands.append([program.strip('"'), *_split(rest)])
    return commands


def _split(line: str) -> list[str]:
    # shlex reads a character at a time, which would take longer than all the rest of a hit.
    words = re.findall(r"""(?:"(?:[^"\\]|\\.)*"|\\.|\S)+""", line)
    return [re.sub(r'"|\\(["\\$`, ])', r"\1", word) if '"' in word or "\\" in word else word for word in words]


def _without_files(words: list[str]) -> list[str]:
    """Takes the input, the output and the forced includes out of one of nvcc's commands."""
    return [
        word
        for before, word in zip(["", *words], words)
        if not ({before, word} & {"-o", "-include"} or word in ("-E", "-c") or word.startswith(_PROBE))
    ]


def _without_paths(words: list[str]) -> str:
    """Writes a command with no path in it. The headers in its folders are in the key by their content."""
    kept, is_in_path = [os.path.basename(words[0])], False
    for before, word in pairwise(words):
        # gcc does not quote a path that has spaces.
        is_in_path = is_in_path and not word.startswith("-")
        if before == "-D" or word.startswith("-D"):
            kept.append(word)
        elif before in options.FORCED:
            kept.append(os.path.basename(word))
        elif is_in_path or before in _BEFORE_A_PATH or word.startswith(("-I", "-L")) or "prefix-map=" in word:
            is_in_path = word != "-I"
        elif "/" in word or "tmpxft_" in word:
            kept.append(re.sub(r"[^=,]*(/|tmpxft_).*", "", word))
            is_in_path = True
        else:
            kept.append(word)
    return " ".join(filter(None, kept))


def _user_folders(words: list[str], search: list[str]) -> frozenset[str]:
    variable = [os.path.normpath(path) for path in os.environ.get("CPATH", "").split(os.pathsep)]
    own = (_named(words, "-I") | set(variable)) - _named(words, "-isystem")
    return frozenset(folder for folder in search if os.path.normpath(folder) in own)


def _given_folders(words: list[str], search: list[str]) -> frozenset[str]:
    given = {os.path.normpath(path) for name in PATH_VARIABLES for path in os.environ.get(name, "").split(os.pathsep)}
    given = given.union(*(_named(words, option) for option in ("-I", "-isystem", "-iquote", "-idirafter")))
    # gcc does not quote a path that has spaces.
    return frozenset(folder for folder in search if os.path.normpath(folder) in given or " " in folder)


def _named(words: list[str], option: str) -> set[str]:
    separate = [word for before, word in pairwise(words) if before == option]
    joined = [word.removeprefix(option) for word in words if word.startswith(option) and word != option]
    return set(map(os.path.normpath, separate + joined))


def _libraries_of(clang: str, meanwhile: Iterator[object]) -> list[str]:
    """Lists the shared libraries that hold clang's code, where the program itself is a stub."""
    listed = _ask([clang, "--version"], meanwhile, LD_TRACE_LOADED_OBJECTS="1")
    return re.findall(r"^\tlib(?:clang|LLVM)\S* => (.+) \(0x", listed, re.MULTILINE)


def _located(program: str, path: str | None) -> str:
    if not (found := find_program(program, path)):
        raise Uncacheable(f"the program {program} cannot be found", Cause.UNSUPPORTED)
    return found


def _digest_of_program(path: str) -> str:
    status = os.stat(path)

    def read() -> str:
        hasher = xxhash.xxh3_64()
        with open(path, "rb") as file:
            if file.read(2) == b"#!":
                # A wrapper script names the programs behind it by paths that differ from node to node.
                return xxhash.xxh3_64_hexdigest(
                    re.sub(rb""""[^"\n]*/[^"\n]*"|'[^'\n]*/[^'\n]*'|\S*/\S*""", b"", file.read())
                )
            while chunk := file.read(1 << 20):
                hasher.update(chunk)
        return hasher.hexdigest()

    if status.st_size < _REMEMBERED_BYTES or abs(time.time() - status.st_ctime) < _SETTLED_SECONDS:
        return read()
    return kit.Adapter(ORIGIN).local_memo((path, stamp_of(status)), read)
