"""Leaves the intermediate stages of its CUDA kernels out of a graph that is being saved.

They are more than half of its bytes, which a fresh node would fetch, unpack and write twice, and Inductor reads none.
Triton does without them under TRITON_STORE_BINARY_ONLY too. Each kernel's own entry still has them.
"""

import dataclasses
import json
from typing import Any

_STAGES = (".source", ".ttir", ".ttgir", ".llir")
# How the name begins of the file in which Triton lists a kernel's other files.
_LIST = "__grp__"


def drop_stages(graph: Any) -> None:
    """Gives a CompiledFxGraph a bundle of Triton kernels that lacks those files."""
    if bundle := graph._triton_bundle:
        kernels = list(map(_without_stages, bundle.kernel_artifacts))
        graph._triton_bundle = dataclasses.replace(bundle, kernel_artifacts=kernels)


def _without_stages(kernel: Any) -> Any:
    if not any(each.filename.endswith(".cubin") for each in kernel.artifacts):
        return kernel
    kept = [each for each in kernel.artifacts if not each.filename.endswith(_STAGES)]
    files = [_listing_the_rest(each) if each.filename.startswith(_LIST) else each for each in kept]
    return dataclasses.replace(kernel, artifacts=files)


def _listing_the_rest(file: Any) -> Any:
    group = json.loads(file.payload)
    group["child_paths"] = {name: path for name, path in group["child_paths"].items() if not name.endswith(_STAGES)}
    return dataclasses.replace(file, payload=json.dumps(group).encode())
