"""Sends the CuTe DSL's lowering through the cache, and so the kernels of FlashAttention-4, quack and the like.

The DSL traces Python into an MLIR module, and lowers that to host code with a cubin inside. Tracing may read anything,
so it always runs, and its module is the key.
"""

import copy
import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import cutlass
from cutlass._mlir import ir
from cutlass._mlir._mlir_libs import _cutlass_ir as native
from cutlass.base_dsl import compile_backend, compiler, env_manager

from kernelcache.cache.adapter import Adapter
from kernelcache.entries.entry import BINARY, Entry
from kernelcache.entries.key import Key, digest
from kernelcache.errors import Cause, Uncacheable
from kernelcache.headers.input_files import InputFiles
from kernelcache.integrations import own_copies
from kernelcache.integrations.startup.sitecustomize import after_import

ADAPTER = Adapter("cute")
# The arguments of `Compiler.compile` that ask for messages, which a hit could not give.
_DIAGNOSTICS = ("remark_output", "collect_compiler_diagnostics", "warnings_as_errors")
_POSITIONAL = ("self", "module", "pipeline", "arch", "enable_debug_info", "enable_verifier")
_TARGET = re.compile(r"\bcubin-chip='?(sm_\w+)")
_DUMPS = {"dump-cubin-path": "cubin", "dump-ptx-path": "ptx"}
_PIPELINE = re.compile(r"builtin\.module\((lir-to-cute-dsl(?:\{enable-pyir=true\})?, *)?cute-to-nvvm\{([^{}]*)\}\)")
# The options that are known to read no file, to write none, and to print nothing.
_PLAIN_OPTION = re.compile(
    r"""cubin-format=bin | cubin-chip=sm_\w+ | opt-level=\d | enable-cuda-dialect
    | (check-inline-asm|enable-(pyir|assertions|cuda-dialect)|rdc|preserve-line-info|cuda-dialect-external-module
       |use-(auto-fdd|grid-invariant-code-motion)-pass)=(true|false)
    | ptx-options=([ ,]*(-O\d|--?(opt-level|maxrregcount|register-usage-level)[= ]\d+|--?fmad[= ](true|false)))*""",
    re.VERBOSE,
)
# Under these, the code holds the paths and lines of its source.
_WITH_LOCATIONS = ("preserve-line-info=true", "enable-assertions=true")
# Any other might name a file, as a target's `link` does.
_GPU_MODULE_ATTRIBUTES = {"sym_name", "link-libraries"}
_LINKED_IN_MODULE = re.compile(rb'(?<="link-libraries" = \[)"[^"]*"(?:, "[^"]*")*')
# How bitcode, an object and a fatbin start. An archive may only refer to its members.
_LINKED_KINDS = (b"BC\xc0\xde", b"\x7fELF", b"\x50\xed\x55\xba")
# What the native compiler reads that may change its output. It has its own libdevice, NVVM and ptxas.
_VARIABLES = ("NVVM_IR_VER_CHK", "CAN_FINALIZE_DEBUG", "LLVM_OVERRIDE_PRODUCER")
# These libraries keep finished kernels, and then never call the DSL. Neither a recording nor --verify would see them.
_OWN_CACHES_OFF = {
    "QUACK_CACHE_ENABLED": "0",
    # With its stored timings it builds only the winner, and a fresh node has to time every config.
    "QUACK_FORCE_CACHE_UPDATE": "1",
    "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "0",
    "FLASHINFER_CUTE_DSL_DISABLE_CACHE": "1",
    "SGLANG_CUTE_AOT_CACHE_DIR": "",
}
# The DSL has chosen this library for the driver.
_hash_native = ADAPTER.loaded_file(native.__file__)
_hash_python = ADAPTER.loaded_file(compiler.__file__)


def install(library: ModuleType) -> None:
    """Wraps the DSL's compiler. Raises NotRecognised, and changes nothing, if this version is not as expected."""
    ADAPTER.wrap(
        (library.Compiler, "compile", _compile, (*_POSITIONAL, *_DIAGNOSTICS, "remark_filter", "warnings_filter")),
        (compile_backend, "load_cache_from_path", _from_own_folder),
        (env_manager, "get_compute_capability_major_minor", _capability),
        library="the CuTe DSL",
    )
    if ADAPTER.is_recording or ADAPTER.is_verifying:
        os.environ.update(_OWN_CACHES_OFF)
    elif ADAPTER.revocations_digest:
        _pass_by_own_caches()


def _pass_by_own_caches() -> None:
    """Keeps those libraries from the kernels that they had finished before the latest revocation."""
    own_copies.move_folder(ADAPTER, "quack", "QUACK_CACHE_DIR")
    own_copies.move_folder(ADAPTER, "flash-attention", "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR")
    # An empty one turns that cache off.
    if os.environ.get("SGLANG_CUTE_AOT_CACHE_DIR") != "":
        own_copies.move_folder(ADAPTER, "sglang", "SGLANG_CUTE_AOT_CACHE_DIR")
    after_import("flashinfer.jit.cute_dsl_core", "revocations", _watch_flashinfer)


def _watch_flashinfer(module: ModuleType) -> None:
    with ADAPTER.guard():
        kernel = module.JitSpecCuteDsl
        ADAPTER.wrap(
            (kernel, "try_load", _load_flashinfers), (kernel, "_export", _save_flashinfers), library="FlashInfer"
        )


def _load_flashinfers(original: Callable[..., Any], self: Any) -> Any:
    if own_copies.is_in_doubt(ADAPTER, self.object_path):
        if os.access(self.module_dir, os.W_OK) and not os.environ.get("FLASHINFER_DISABLE_JIT"):
            return None
        own_copies.warn_of_unchecked(self.object_path, "FlashInfer may not build")
    return original(self)


def _save_flashinfers(original: Callable[..., None], self: Any) -> None:
    original(self)
    own_copies.mark(self.object_path, ADAPTER.revocations_digest)


def _from_own_folder(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Finds nothing in the DSL's folder, whose key has the paths of linked libraries and not their content."""
    return original(*arguments, **options) if ADAPTER.keeps_nothing or ADAPTER.is_closed else None


def _capability(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Answers with `prewarm`'s target. With no GPU, the DSL would assume a B200."""
    return ADAPTER.prewarm_capability() or original(*arguments, **options)


def _compile(original: Callable[..., Any], self: Any, module: Any, pipeline: str, *rest: Any, **options: Any) -> Any:
    """Wraps `Compiler.compile`, which lowers a module in place, and then calls a hook that may add to it."""

    def key() -> Key:
        if asked := [name for name in _DIAGNOSTICS if options.get(name)]:
            raise Uncacheable(f"it asks for the compiler's messages, with {asked[0]}", Cause.UNSUPPORTED)
        is_unchanged = original.__code__.co_filename == compiler.__file__
        if not (is_unchanged and self.passmanager.PassManager is native._mlir.passmanager.PassManager):
            raise Uncacheable("other code has replaced a part of the DSL's compiler")
        return _key(module, pipeline, files, dumps)

    def lower() -> None:
        # The hook's additions depend on arguments that are not in the module, so they are not stored.
        unhooked = copy.copy(self)
        unhooked._post_compile_hook = None
        original(unhooked, module, pipeline, *rest, **options)

    def save(_: None) -> dict[str, bytes]:
        return {BINARY: _text_of(module, pipeline), **{kind: path.read_bytes() for kind, path in dumps.items()}}

    def load(entry: Entry) -> None:
        lowered = ir.Module.parse(entry.binary.decode(), module.context)
        for kind, path in dumps.items():
            entry.write_to(path, kind)
        _move_content(lowered, module)

    files, dumps = InputFiles(), dict[str, Path]()
    # The symbol goes on with the arguments' types and values.
    name = re.sub(r"^cutlass_(__call___)?|_(object_at|(Fake)?Tensor|Ptr).*|_$", "", _symbol_of(module))[:80]
    ADAPTER.run(name, key=key, build=lower, save=save, load=load, reads=files)
    if self._post_compile_hook:
        self._post_compile_hook(module)
    return module


def _key(module: Any, pipeline: str, files: InputFiles, dumps: dict[str, Path]) -> Key:
    """Makes a lowering's key. The files that it will read are noted in `files`, and those it will write in `dumps`."""
    if os.environ.get("CUTE_DSL_KEEP"):
        raise Uncacheable("CUTE_DSL_KEEP asks for the compiler's files", Cause.UNSUPPORTED)
    if not (match := _PIPELINE.fullmatch(pipeline)) or len(targets := set(_TARGET.findall(pipeline))) != 1:
        raise Uncacheable("it has a pipeline of its own", Cause.UNSUPPORTED)
    gpu_modules = [each for each in module.body.operations if each.operation.name == "gpu.module"]
    if unknown := {name for each in gpu_modules for name in _attributes(each)} - _GPU_MODULE_ATTRIBUTES:
        raise Uncacheable(f"its GPU module has the attribute {min(unknown)}")
    target, parts = targets.pop(), {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    for option in shlex.split(match[2]):
        name, _, value = option.partition("=")
        if name == "link-libraries":
            value = _linked(value.split(","), files)
        elif name in _DUMPS and name not in parts and len(gpu_modules) == 1 and os.path.isdir(os.path.dirname(value)):
            dumps[_DUMPS[name]], value = Path(f"{value}.{target}.{_DUMPS[name]}"), "kept"
        elif not _PLAIN_OPTION.fullmatch(option):
            raise Uncacheable(f"its option {option} may read or write files, or print", Cause.UNSUPPORTED)
        parts[name] = f"{parts[name]}; {value}" if name in parts else value
    text = _LINKED_IN_MODULE.sub(
        lambda paths: _linked(shlex.split(os.fsdecode(paths[0]).replace('", "', '" "')), files).encode(),
        _text_of(module, pipeline),
    )
    # The DSL is not the key's toolchain, which a setting can waive: the host code calls this build's runtime.
    build = f"{cutlass.__version__} {Path(native.__file__).name} {digest((_hash_native() + _hash_python()).encode())}"
    parts |= {"function": _symbol_of(module), "module": digest(text), "extension": match[1] or "", "dsl": build}
    return Key(parts, target)


def _linked(paths: list[str], files: InputFiles) -> str:
    """Describes linked libraries by their content, and the endings of their names."""
    if others := [path for path in paths if not files.read(path).startswith(_LINKED_KINDS)]:
        raise Uncacheable(f"it links {others[0]}, which is no file of bitcode or object code")
    return ",".join(files.digest(path) + Path(path).suffix for path in paths)


def _text_of(module: Any, pipeline: str) -> bytes:
    """Prints a module. The generic form has every attribute, and no constant is cut short unless a limit is given."""
    form = {"print_generic_op_form": True, "assume_verified": True}
    has_locations = any(each in pipeline for each in _WITH_LOCATIONS)
    return bytes(module.operation.get_asm(binary=True, enable_debug_info=has_locations, **form))


def _symbol_of(module: Any) -> str:
    """Names the function that was traced, which comes after those that it calls."""
    symbols = [_attributes(each).get("sym_name") for each in module.body.operations]
    return next((str(each).strip('"') for each in reversed(symbols) if each is not None), "module")


def _attributes(operation: Any) -> dict[str, Any]:
    attributes = operation.attributes
    return {each.name: each.attr for each in map(attributes.__getitem__, range(len(attributes)))}


def _move_content(source: Any, module: Any) -> None:
    """Makes a module what the lowering would have made of it, as callers go on with the one that they passed."""
    for each in list(module.body.operations):
        each.operation.erase()
    for each in list(source.body.operations):
        module.body.append(each.operation)
    for name in _attributes(module.operation):
        del module.operation.attributes[name]
    for name, value in _attributes(source.operation).items():
        module.operation.attributes[name] = value
