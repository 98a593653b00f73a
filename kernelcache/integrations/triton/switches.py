"""Triton's switches under which the user wants a real compile, or gets a binary that its key does not describe."""

import os

import triton

_SWITCHES = {
    "always_compile": "TRITON_ALWAYS_COMPILE",
    "override": "TRITON_KERNEL_OVERRIDE",
    "dump_ir": "TRITON_KERNEL_DUMP",
    "use_ir_loc": "USE_IR_LOC",
}


def switch_in_use() -> str:
    """Returns the variable of a switch that is on, or ""."""
    if not hasattr(triton, "knobs"):
        return next((name for name in _SWITCHES.values() if os.environ.get(name, "") not in ("", "0")), "")
    return next((name for knob, name in _SWITCHES.items() if getattr(triton.knobs.compilation, knob, None)), "")
