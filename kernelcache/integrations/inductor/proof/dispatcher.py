"""Looks for kernels that the job has given to torch's own ops. Tracing and constant folding run them."""

import functools
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kernelcache.errors import Uncacheable
from kernelcache.integrations.inductor.proof import ownership

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_REGISTERED_AT = re.compile(r"registered at ([^\n:]*):")
# Torch's sources in C++.
_IN_TORCHS_BUILD = re.compile("(aten/src/ATen|torch/csrc|third_party)/")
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
    cleared: dict[int, object] = {}
    for op in _own_ops():
        for table in (op.py_kernels, op.python_key_table, op.functorch_table):
            for key, kernel in table.items():
                if ownership.foreign_code_in(kernel, cleared) is not None:
                    found.append((f"{op} for {getattr(key, '__name__', key)}", kernel))
    return sorted(found, key=lambda each: each[0])


def _foreign_kernels() -> Iterator[str]:
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.partition("::")[0] in ownership.NAMESPACES]
    dumps = [(name, torch._C._dispatch_dump(name)) for name in names]
    # An op's whole table has the fallbacks, which serve every op.
    dumps.append(("aten::alias", torch._C._dispatch_dump_table("aten::alias")))
    for name, dump in dumps:
        for file in _REGISTERED_AT.findall(dump):
            if _is_foreign(file, name.startswith("aten::")):
                yield f"{name} has a kernel that is not torch's, registered in {os.path.basename(file)}"


@functools.cache
def _is_foreign(file: str, is_for_aten: bool) -> bool:
    """Whether a kernel that was registered in a file may be anyone's but torch's."""
    if file == os.devnull or _IN_TORCHS_BUILD.search(file):
        return False
    return not file.startswith(_TORCH_FOLDER) or (is_for_aten and file.startswith(_ON_ANYONES_BEHALF))


def _own_ops() -> Iterator[Any]:
    """Yields those of torch's ops that Python has asked for. No other can have a kernel in Python."""
    yield from filter(lambda op: not ownership.is_custom_op(op), list(torch._ops._higher_order_ops.values()))
    for namespace in ownership.NAMESPACES & vars(torch.ops).keys():
        for packet in list(vars(vars(torch.ops)[namespace]).values()):
            if type(packet) is torch._ops.OpOverloadPacket:
                yield from (vars(packet)[name] for name in packet._dir if name in vars(packet))


def _modules() -> list[Any]:
    return [each for each in list(sys.modules.values()) if type(each) is type(sys)]
