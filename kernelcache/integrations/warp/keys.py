"""The keys of what Warp compiles. Its own hash has the paths of include folders, and none of the headers in them."""

import inspect
import os
import platform
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import warp
from warp._src import build, context

from kernelcache.compilers.cc.levels import host_target
from kernelcache.entries.key import Key, as_lines, bare_digest, digest
from kernelcache.errors import Cause, Uncacheable
from kernelcache.headers import file_macros, inline_assembly, macros
from kernelcache.headers.disk import Disk
from kernelcache.headers.lexer import definitions_in, words_in
from kernelcache.integrations.warp import headers

_NATIVE = os.path.join(build.warp_home, "native")
_IN_BOTH = {"optimization_level", "verify_fp", "fast_math", "fuse_fp", "use_precompiled_headers"}
_CUDA_OPTIONS = _IN_BOTH | {"arch", "arch_suffix", "config", "lineinfo", "llvm_cuda"}
_CPU_OPTIONS = _IN_BOTH | {"mode", "block_dim", "enable_tiles_in_stack_memory"}
# Every parameter that a build may have: its options, and those that are in the key in another form or do not matter.
_FOLDERS = {"pch_dir", "extra_include_dirs"}
CUDA_PARAMETERS = _CUDA_OPTIONS | _FOLDERS | {"cu_path", "output_path", "compile_time_trace", "ltoirs", "fatbins"}
CPU_PARAMETERS = _CPU_OPTIONS | _FOLDERS | {"obj_path", "cpp_path", "extra_flags", "verbose"}
# Warp's comments give the path and the line of each Python function, and the line of each statement.
_PLACE = re.compile(r"^// [^*\n]*:\d+$|(?<= )<L \d+>$", re.MULTILINE)
_RAW_STRING = re.compile(r'R"[^\s()\\"]{0,16}\(')
_INCLUDE_FLAG = re.compile(r"(?<!\S)-I\s*(\S+)")
# Flags that make clang read or write files, or read the clock.
_UNKNOWN_INPUT = re.compile(r"^(@|-i|--include|-load|-dependency|-f(module|plugin|profile|time))|__DATE__|__TIME")


def cuda_key(given: Mapping[str, Any], disk: Disk) -> Key:
    """Makes the key for the arguments of `build_cuda`. Raises Uncacheable."""
    if given.get("compile_time_trace") or "WARP_DUMP_LTOIR" in os.environ:
        raise Uncacheable(
            "compile_time_trace or WARP_DUMP_LTOIR asks for files that only a compile writes", Cause.UNSUPPORTED
        )
    output = os.path.splitext(given["output_path"])[1].lstrip(".")
    options = {name: given[name] for name in _CUDA_OPTIONS if name in given} | {"output": output}
    has_line_info = given["config"] == "debug" or bool(given.get("lineinfo"))
    # NVRTC is given the source's name without its folder, so what lies beside the source is the working directory.
    path, by_clang = given["cu_path"], bool(given.get("llvm_cuda"))
    beside = os.path.dirname(path) if by_clang else os.curdir
    folders = [_NATIVE, *_include_folders(given.get("extra_include_dirs", ()))]
    found = headers.reachable(Path(path).read_bytes(), beside, folders, disk, by_clang=by_clang)
    parts = _module_parts(path, folders, found, options, has_line_info)
    if linked := [f"{kind}: {digest(code)}" for kind in ("ltoirs", "fatbins") for code in given.get(kind) or ()]:
        parts["linked"] = "\n".join(linked)
    # PTX serves later GPUs too, so `prewarm` is to carry it for any target.
    target = "" if output == "ptx" else f"sm_{given['arch']}{given.get('arch_suffix', '')}"
    return Key(parts, target, _clang() if by_clang else _nvrtc())


def cpu_key(given: Mapping[str, Any], disk: Disk) -> Key:
    """Makes the key for the arguments of `build_cpu`. Raises Uncacheable."""
    extra_folders = _include_folders(given.get("extra_include_dirs", ()))
    folders = [_NATIVE, *_INCLUDE_FLAG.findall(given["extra_flags"]), *extra_folders]
    flags = _INCLUDE_FLAG.sub("", given["extra_flags"]).split()
    for flag in flags:
        if _UNKNOWN_INPUT.search(flag) or os.path.isfile(flag.rpartition("=")[2]):
            raise Uncacheable(f"cpu_compiler_flags has {flag}, whose input is not known")
    options = {name: given[name] for name in _CPU_OPTIONS if name in given} | {"flags": " ".join(flags)}
    source, defined = given["cpp_path"], definitions_in(re.sub(r"(?<!\S)-D ", "-D", " ".join(flags)).split())
    found = headers.reachable(
        Path(source).read_bytes(), os.path.dirname(source), folders, disk, by_clang=True, defined=defined
    )
    # Warp's clang cannot be asked what it read.
    code = headers.code_of(found) if any(b"asm" in each for each in found.texts) else ""
    if doubt := inline_assembly.doubt_in(code):
        raise Uncacheable(f"it may have the assembler read a file, by {doubt}")
    parts = _module_parts(source, folders, found, options, given["mode"] == "debug")
    if "-march=native" in flags:
        parts["cpu"] = "\n".join([f"model: {context._get_host_cpu_name()}", *sorted(context._get_cpu_feature_set())])
    return Key(parts, host_target(), _clang())


def lto_key(symbol: str, compile_it: Callable[..., Any]) -> Key:
    """Makes the key of some libmathdx code, from its symbol and the plain values that `compile_it` uses."""
    values = inspect.getclosurevars(compile_it).nonlocals
    plain = {name: value for name, value in values.items() if _is_plain(value)}
    toolchain = f"libmathdx {context.runtime.get_libmathdx_version()}, {_nvrtc()}"
    # The symbol has the architecture. With no target, `prewarm` carries it along with the module that links it.
    return Key({"symbol": symbol, "options": _lines(plain), "warp": _installation()}, "", toolchain)


def digest_of_headers(source: str, module_options: Mapping[str, Any]) -> str:
    """Identifies the headers that a CUDA source can reach, with Warp's own. Raises Uncacheable."""
    folders = [_NATIVE, *_include_folders(module_options.get("extra_cuda_include_dirs", ()))]
    found = headers.reachable(source.encode(), os.curdir, folders, Disk(), by_clang=False)
    held = found.paths if _names_a_file(found) else []
    return bare_digest(os.fsencode("\n".join([_installation(), *found.lines, *held])))


def _module_parts(
    path: str, folders: list[str], found: headers.Reached, options: dict[str, Any], has_line_info: bool
) -> dict[str, str]:
    text = found.texts[0].decode(errors="backslashreplace")
    parts = {
        # In a raw string, what looks like a comment is data.
        "source": text if _RAW_STRING.search(text) else _PLACE.sub("", text),
        "options": _lines(options),
        "headers": "\n".join(found.lines),
        "warp": _installation(),
    }
    if has_line_info:
        # A debugger or a profiler opens the files by the paths in the binary.
        parts["paths"] = "\n".join([os.path.basename(path), *folders])
    if _names_a_file(found):
        # Only clang is told the source's folder, which is made for each build within the module's own.
        above = os.path.dirname(os.path.dirname(path)) if path.endswith(".cpp") or options.get("llvm_cuda") else ""
        parts["held paths"] = "\n".join([os.path.join(above, os.path.basename(path)), *found.paths])
    return parts


def _names_a_file(found: headers.Reached) -> bool:
    """Whether the user's code has __FILE__ or its like. `assert` is on only in debug mode, which has its paths."""
    words = (*file_macros.MACROS, *file_macros.BUILTINS)
    whole = os.fsdecode(b"\n".join(found.texts).replace(b"\\\n", b""))
    if not any(word in whole for word in words) and not macros.pasted_builtin(words[:-1], whole):
        return False
    code = headers.code_of(found)
    return not words_in(code).isdisjoint(words) or bool(macros.pasted_builtin(words[:-1], code))


def _include_folders(folders: Sequence[Any]) -> list[str]:
    if not all(os.path.isabs(each) and os.path.isdir(each) for each in folders):
        raise Uncacheable("an extra include folder is not valid")
    return [os.path.realpath(each) for each in folders]


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, int | float | str | None)


def _lines(values: Mapping[str, object]) -> str:
    return as_lines({name: values[name] for name in sorted(values)})


def _installation() -> str:
    """Identifies Warp's release and its headers. Device code follows the host's ABI, so the platform is there too."""
    version, native = warp.__version__, headers.digest_of_folder(_NATIVE)
    return _lines({"version": version, "headers": native, "platform": f"{sys.platform} {platform.machine()}"})


def _nvrtc() -> str:
    version = context.runtime.toolkit_version
    if version is None:
        raise Uncacheable("this Warp was built without CUDA", Cause.UNSUPPORTED)
    return f"warp-nvrtc {version[0]}.{version[1]}"


def _clang() -> str:
    return f"warp-clang {context.runtime.get_llvm_version()}"
