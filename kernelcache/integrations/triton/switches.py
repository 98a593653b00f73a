"""The settings of a process that decide what Triton builds: its knobs, its variables, its tools and its own code.

Every knob counts, unless it is listed here as harmless. So a knob that a later Triton adds is in the key by itself.
"""

import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars

from kernelcache.entries.key import digest
from kernelcache.errors import Cause, Uncacheable
from kernelcache.integrations.triton import patches
from kernelcache.support.files import Stamp, stamp_of
from kernelcache.support.job_signals import passed_on

# Under these the user wants a real compile, or gets a binary that no key describes.
_SWITCHES = {
    "always_compile": "TRITON_ALWAYS_COMPILE",
    "override": "TRITON_KERNEL_OVERRIDE",
    "dump_ir": "TRITON_KERNEL_DUMP",
    "use_ir_loc": "USE_IR_LOC",
}
# Knobs, and whole groups of them, that no kernel's files depend on.
_HARMLESS = frozenset(
    (
        *("autotuning", "build", "cache", "proton", "redis"),
        *("compilation.front_end_debugging", "compilation.listener"),
        *("runtime.jit_cache_hook", "runtime.jit_post_compile_hook"),
        *("runtime.launch_enter_hook", "runtime.launch_exit_hook"),
        *("runtime.kernel_load_start_hook", "runtime.kernel_load_end_hook", "runtime.kernel_unload_hook"),
        *("nvidia.cuobjdump", "nvidia.nvdisasm", "nvidia.dump_ptxas_log", "nvidia.libcuda_path", "amd.libhip_path"),
    )
)
# These act only through a compile's options, which Triton's digest covers.
_IN_OPTIONS = frozenset(
    (
        *("runtime.debug", "compilation.instrumentation_mode", "compilation.fpsan_homomorphic_casts"),
        *("nvidia.ptxas_options", "nvidia.libdevice_path"),
    )
)
_NVIDIA = "triton.backends.nvidia.compiler"
_NAMES_A_PATH = re.compile(r"_(PATHS?|DIR|MIR)$")
PACKAGE = os.path.dirname(os.path.realpath(triton.__file__))


def compiler_conditions() -> dict[str, str]:
    """Returns the process's settings that a Triton binary depends on. Those that are as Triton comes are left out.

    No value has a path in it. It needs no GPU and starts no compiler. Triton's own build, with the version of the
    assembler that it ships, is not among them. Raises Uncacheable if a setting's effect cannot be known.
    """
    variables = _variables()
    conditions = variables | dict(_knobs(variables, _HARMLESS, None)) | _code()
    # The back end reads the knob once, when it is imported.
    options = getattr(sys.modules.get(_NVIDIA), "CUDAOptions", None)
    if at_import := getattr(options, "ptx_options", None):
        conditions["assembler options"] = checked_options(at_import)
    return conditions


def conditions_beyond(hashed_variables: Mapping[str, str], target: Any) -> dict[str, str]:
    """Returns those of `compiler_conditions` that Triton's digest of a kernel leaves out. As a rule there are none."""
    variables = _variables()
    # Under AsyncCompileMode, the digest has the variables as they were when the compile was asked for.
    changed = {
        name: variables.get(name, "(not set)")
        for name in sorted({*variables, *hashed_variables})
        if variables.get(name) != hashed_variables.get(name)
    }
    return changed | dict(_knobs(variables, _HARMLESS | _IN_OPTIONS, target)) | _code()


def switch_in_use() -> str:
    """Returns the variable of a switch that is on, or ""."""
    return next((name for knob, name in _SWITCHES.items() if getattr(triton.knobs.compilation, knob, None)), "")


def checked_options(options: str) -> str:
    """Returns the assembler's options. Raises Uncacheable if one names a file, which may name others."""
    if "/" in options or any(os.path.isfile(word) for word in re.split(r"[\s=,@]+", options)):
        raise Uncacheable(f"the assembler's options name a file ({options})")
    return options


def content_of(path: str) -> str:
    """Returns a file's digest. The file is read again only when it has changed."""
    return _digest_of(path, stamp_of(os.stat(path)))


@lru_cache(maxsize=64)
def _digest_of(path: str, stamp: Stamp) -> str:
    return digest(Path(path).read_bytes())


def _variables() -> dict[str, str]:
    """Returns the variables that Triton's library reads. It refuses to read one that is not on its own list."""
    if switch := switch_in_use():
        raise Uncacheable(f"{switch} is set", Cause.TURNED_OFF)
    variables = dict(sorted(get_cache_invalidating_env_vars().items()))
    return {name: _text_of(name, value) for name, value in variables.items()}


def _knobs(variables: Mapping[str, str], left_out: frozenset[str], target: Any) -> Iterator[tuple[str, str]]:
    """Yields each knob that is not at its default, unless one of `variables` says the same.

    A `target` of None stands for the active GPU.
    """
    knobs = triton.knobs
    for group_name, group in vars(knobs).items():
        if not isinstance(group, knobs.base_knobs) or group_name in left_out:
            continue
        for name, knob in vars(type(group)).items():
            full_name = f"{group_name}.{name}"
            if name.startswith("_") or full_name in left_out:
                continue
            if isinstance(knob, knobs.env_nvidia_tool):
                path = vars(group).get(name, os.environ.get(knob.key))
                text = _tool(knob, path) if path and _may_run(name, target) else ""
            elif isinstance(knob, knobs.env_base):
                text = _setting(knob, group, name, variables)
            elif patches.is_method(knob):
                continue
            else:
                value = getattr(group, name)
                text = patches.text_of(full_name, value) if callable(value) else str(value or "")
            if text:
                yield full_name, text


def _setting(knob: Any, group: Any, name: str, variables: Mapping[str, str]) -> str:
    """Writes the value of a knob that has a variable. A program can also set the knob, and leave the variable be."""
    value, by_variable = getattr(group, name), knob.__get__(type(group)(), type(group))
    is_default = knob.key not in os.environ or value == getattr(knob, "default", None)
    if value == by_variable and (is_default or knob.key in variables):
        return ""
    if name in ("libdevice_path", "lld_path") and value:
        return content_of(value) if os.path.isfile(value) else "(missing)"
    return checked_options(value) if name == "ptxas_options" and value else _text_of(knob.key, str(value))


def _text_of(variable: str, value: str) -> str:
    if _NAMES_A_PATH.search(variable) or "/" in value:
        raise Uncacheable(f"{variable} names a plugin or other files")
    return value


@passed_on
def _may_run(tool: str, target: Any) -> bool:
    """Whether a build for a target may run a tool. FlashInfer's import names the later assembler, for any GPU."""
    if tool != "ptxas_blackwell":
        return True
    try:
        target = target or triton.runtime.driver.active.get_current_target()
        # The back end is asked with names in the place of its knobs, since to read one is to run the program.
        names = SimpleNamespace(nvidia=SimpleNamespace(ptxas="ptxas", ptxas_blackwell=tool))
        choose = FunctionType(sys.modules[_NVIDIA].get_ptxas.__code__, {"knobs": names})
        return bool(choose(target.arch) != "ptxas")
    except Exception:
        return True


def _tool(knob: Any, path: str) -> str:
    """Identifies an assembler other than Triton's own. Reading the knob itself would run the program."""
    found = shutil.which(path)
    # Triton falls back on its own if the program is not there.
    if not found or os.path.realpath(found) == os.path.realpath(f"{PACKAGE}/backends/nvidia/bin/{knob.binary}"):
        return ""
    with open(found, "rb") as file:
        if file.read(4) != b"\x7fELF":
            raise Uncacheable(f"{knob.key} names a script, which may run anything")
    return content_of(found)


def _code() -> dict[str, str]:
    return {name: patches.text_of(name, value) for name, value in patches.foreign_code()}
