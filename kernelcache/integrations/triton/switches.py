"""Triton's switches under which the user wants a real compile, or gets a binary that its key does not describe."""

import os
import sys
import traceback

import triton

_SWITCHES = {
    "always_compile": "TRITON_ALWAYS_COMPILE",
    "override": "TRITON_KERNEL_OVERRIDE",
    "dump_ir": "TRITON_KERNEL_DUMP",
    "use_ir_loc": "USE_IR_LOC",
}


def switch_in_use() -> str:
    """Returns the variable of a switch that is on, or ""."""
    if _has_torch_disabled_caches():
        return "TORCHINDUCTOR_FORCE_DISABLE_CACHES"
    if not hasattr(triton, "knobs"):
        return next((name for name in _SWITCHES.values() if os.environ.get(name, "") not in ("", "0")), "")
    return next((name for knob, name in _SWITCHES.items() if getattr(triton.knobs.compilation, knob, None)), "")


def _has_torch_disabled_caches() -> bool:
    """Whether Inductor is the caller, with its caches off. A compile worker learns that only from its kernel."""
    if "torch._inductor.runtime.triton_heuristics" not in sys.modules:
        return False
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    callers = (frame.f_locals.get("self") for frame in frames if frame.f_code.co_name == "_precompile_config")
    return bool(getattr(next(callers, None), "inductor_meta", {}).get("force_disable_caches"))
