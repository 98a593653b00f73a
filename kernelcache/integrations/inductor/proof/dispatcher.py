"""Looks for kernels that the job has given to torch's own ops. Tracing and constant folding run them."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kernelcache.integrations.common import Uncacheable
from kernelcache.integrations.inductor.proof import ownership

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
# A registration from outside torch's sources in C++.
_NOT_IN_TORCHS_BUILD = re.compile(r"registered at (?![^\n:]*(?:aten/src/ATen|torch/csrc|third_party)/)([^\n:]*):")
# The public functions that register a kernel give these files as its origin, whoever has called them.
_ON_ANYONES_BEHALF = (f"{_TORCH_FOLDER}library.py", f"{_TORCH_FOLDER}_library{os.sep}")


class _LastLook:
    """The dispatcher is read again only if Python has registered a kernel, or native code has been loaded."""

    stamp: object = None
    reason = ""


def note_registration(original: Callable[..., Any], self: Any, *rest: Any, **more: Any) -> Any:
    """Wraps the methods of torch.library.Library that register a kernel."""
    # Torch registers no kernel after its import but for its own ops, and a job mostly for its own.
    if self.ns in ownership.NAMESPACES or self.ns == "_" or str(rest[:1]).startswith(("('aten::", "(<OpOverload")):
        _LastLook.stamp = None
    return original(self, *rest, **more)


def check_kernels_are_torchs() -> None:
    """Raises Uncacheable if the dispatcher has a foreign kernel for one of torch's ops. It does not say which code."""
    files = [str(vars(each).get("__file__")) for each in _modules()]
    # Inductor's own kernels register nothing.
    extensions = sum(file.endswith(".so") and not file.endswith(".main.so") for file in files)
    stamp = extensions, len(torch.ops.loaded_libraries)
    # A kernel that was found may have been taken away since.
    if stamp != _LastLook.stamp or _LastLook.reason:
        _LastLook.stamp, _LastLook.reason = stamp, next(_foreign_kernels(), "")
    if _LastLook.reason:
        raise Uncacheable(_LastLook.reason)


def foreign_python_kernels() -> list[tuple[str, object]]:
    """Lists the foreign functions that `py_impl` has given to torch's ops, each with its place."""
    found = []
    for op in _own_ops():
        for table in (op.py_kernels, op.python_key_table, op.functorch_table):
            if table:
                foreign = (item for item in table.items() if ownership.foreign_code_in(item[1]) is not None)
                found += [(f"{op} for {getattr(key, '__name__', key)}", kernel) for key, kernel in foreign]
    return sorted(found, key=lambda each: each[0])


def _foreign_kernels() -> Iterator[str]:
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.partition("::")[0] in ownership.NAMESPACES]
    dumps = [(name, torch._C._dispatch_dump(name)) for name in names]
    # An op's whole table has the fallbacks, which serve every op.
    dumps.append(("aten::alias", torch._C._dispatch_dump_table("aten::alias")))
    for name, dump in dumps:
        for file in _NOT_IN_TORCHS_BUILD.findall(dump):
            is_unnamed = file == os.devnull
            is_torchs = is_unnamed or file.startswith(_TORCH_FOLDER)
            if not is_torchs or (name.startswith("aten::") and file.startswith(_ON_ANYONES_BEHALF)):
                yield f"{name} has a kernel that is not torch's, registered in {os.path.basename(file)}"


def _own_ops() -> Iterator[Any]:
    """Yields those of torch's ops that Python has asked for. No other can have a kernel in Python."""
    yield from filter(lambda op: not ownership.is_custom_op(op), list(torch._ops._higher_order_ops.values()))
    for namespace in ownership.NAMESPACES & vars(torch.ops).keys():
        for packet in list(vars(vars(torch.ops)[namespace]).values()):
            if type(packet) is torch._ops.OpOverloadPacket:
                yield from (vars(packet)[name] for name in packet._dir if name in vars(packet))


def _modules() -> list[Any]:
    return [each for each in list(sys.modules.values()) if type(each) is type(sys)]
