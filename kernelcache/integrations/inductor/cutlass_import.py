"""Spares a lookup the import of CUTLASS, which takes longer than all else that a hit does.

To make a graph's key, torch imports its code generators. In 2.14 one imports CUTLASS, where that is installed,
only to say how one of its classes is pickled. That can wait until the class exists.
"""

import sys
from collections.abc import Callable

from kernelcache.integrations.startup.sitecustomize import after_import

# The versions in which this is known to spare the import, and to do no harm.
TORCH_VERSIONS = ("2.14.",)
_GENERATOR = "torch._inductor.codegen.nv_universal_gemm.nv_universal_gemm_utils"
_WITH_THE_CLASS = "cutlass.operators.metadata"


def register_generators(original: Callable[[], None]) -> None:
    """Wraps the function that imports the code generators."""
    if _GENERATOR in sys.modules or "cutlass" in sys.modules:
        return original()
    # This makes the import fail at once, which torch takes for CUTLASS not being installed.
    sys.modules[_WITH_THE_CLASS] = None  # type: ignore[assignment]
    try:
        original()
    finally:
        sys.modules.pop(_WITH_THE_CLASS, None)
    if register := getattr(sys.modules.get(_GENERATOR), "_register_scaled_operand_constraints_pickling", None):
        after_import(_WITH_THE_CLASS, "pickling", lambda _: register())
