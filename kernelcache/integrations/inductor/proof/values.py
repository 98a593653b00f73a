"""Describes torch's objects, and the foreign code that holds them."""

import re
import sys
import types
from typing import Any

import torch

from kernelcache.entries.key import digest
from kernelcache.errors import Uncacheable
from kernelcache.integrations.inductor.proof import modules, ownership, ranks, search
from kernelcache.integrations.inductor.proof.captured import Describer

_NAMED_BY_THEIR_TEXT = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, torch.qscheme)
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
# What these of torch's functions return is not settled by their arguments.
_READS_THE_OUTSIDE = re.compile(r"load|from_file|rand(n|int|perm)?(_like)?|(initial_)?seed|mem_get_info|memory_\w+")
# Under any other tag an op gets the strides that it was traced with, and so gives the results that it gave then.
_OTHER_STRIDES = ("flexible_layout", "needs_contiguous_strides")
_MAX_ELEMENTS = 1 << 20


class Values:
    """Describes the values of one graph's compile, and notes what they depend on."""

    def __init__(self, *, is_traced: bool = True) -> None:
        """`is_traced` says that AOTAutograd has done its part."""
        self._is_traced = is_traced
        self._describer = Describer(ownership.is_torchs, self._special)
        self.has_foreign_code = False
        # Whether the graph has a collective, a DTensor or a mesh.
        self.is_distributed = False
        self.devices: set[torch.device] = set()

    def text_of(self, value: Any, place: str) -> str:
        """Describes a value in full. Raises Uncacheable, naming its place, if that cannot be done."""
        self.has_foreign_code |= ownership.foreign_code_in(value) is not None
        try:
            return self._describer.text_of(value)
        except Uncacheable as reason:
            raise Uncacheable(f"{place} cannot be described: {reason}") from None

    def is_named(self, name: str) -> bool:
        """Whether any code described so far has a name, as an attribute or as a string."""
        return name in self._describer.names

    def _special(self, value: Any) -> str | None:
        kind = type(value)
        if issubclass(kind, _NAMED_BY_THEIR_TEXT + _SYMBOLS) or _is_sympys(kind):
            return str(value)
        if issubclass(kind, ownership.OPS):
            return self._op_in_code(value)
        if value is torch.ops:
            # It has a namespace only once that has been asked for.
            for namespace in {name.partition("::")[0] for name in torch._C._dispatch_get_all_op_names()}:
                getattr(value, namespace)
        if kind.__module__.endswith(("tensor.placement_types", "_C._distributed")) and ownership.is_torchs(kind):
            return repr(value)
        if issubclass(kind, torch.Tensor):
            return _tensor(value)
        if text := ranks.text_of(value):
            self.is_distributed = True
            return text
        if search.is_torchs_table(value):
            return f"torch's {kind.__name__}"
        if value is getattr(sys.modules.get("torch._dynamo.utils"), "counters", None):
            return "torch's counters"
        if kind.__name__ == "FakeScriptObject" and ownership.is_torchs(kind):
            return self._describer.text_of(value.real_obj)
        if kind.__name__ == "SubConfigProxy" and ownership.is_torchs(kind):
            return f"torch's settings {value._prefix}"
        if hasattr(kind, "__members__") and ownership.is_torchs(kind):
            return str(value)
        _refuse_ways_out(value)
        return None

    def custom_op(self, op: Any, *, has_results: bool) -> str:
        """Describes a custom op by all that Inductor can learn of it.

        `has_results` says that the caller describes its fake results, for the inputs that it is given.
        """
        if not self._is_traced:
            raise Uncacheable(f"torch's key does not cover the Python of the custom op {op}, such as its backward")
        if isinstance(op, torch._ops.HigherOrderOperator):
            raise Uncacheable(f"it has the higher-order op {op.name()}, which is not torch's")
        packet = getattr(op, "overloadpacket", op)
        overloads = [getattr(packet, name) for name in packet.overloads()]
        entries = modules.registered_for(op)
        self.has_foreign_code |= bool(entries)
        if entries or not has_results or any(map(_takes_other_strides, overloads)):
            entries += [("fake", _fake_of(each)) for each in overloads]
        schemas = [f"{each._schema} {sorted(map(str, each.tags))}" for each in overloads]
        return f"{op} {digest(repr((schemas, self.text_of(entries, f'the custom op {op}'))).encode())[5:21]}"

    def _op_in_code(self, op: Any) -> str:
        """Describes an op that some code can put into a graph."""
        if ownership.is_custom_op(op):
            return self.custom_op(op, has_results=False)
        self.is_distributed |= ranks.is_collective(op)
        return str(op)


def _takes_other_strides(op: Any) -> bool:
    default = torch._functorch.config.custom_op_default_layout_constraint
    return default in _OTHER_STRIDES or any(tag.name in _OTHER_STRIDES for tag in op.tags)


def _fake_of(op: Any) -> object:
    """Returns what gives a custom op's fake results. Raises Uncacheable if tracing may run other code of it."""
    fake = ownership.fake_of(op._name)
    if fake is None or op.py_kernels or op._can_decompose():
        raise Uncacheable(f"the code that traces the custom op {op} cannot be read")
    return fake


def _tensor(tensor: Any) -> str:
    """Describes a tensor that is held by some code or a graph, with its elements."""
    described = f"{tensor.dtype}{list(tensor.shape)} {tensor.device}"
    if isinstance(tensor, torch._subclasses.FakeTensor) or tensor.is_meta:
        return described
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not is_plain or tensor.is_quantized or tensor.numel() > _MAX_ELEMENTS:
        raise Uncacheable(f"it holds a {type(tensor).__name__}, {described}")
    with torch.utils._python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
        return f"{described} {tensor.stride()} {tensor.is_pinned()} {digest(repr(tensor.tolist()).encode())}"


def _refuse_ways_out(code: Any) -> None:
    """Raises Uncacheable for those of torch's functions that reach other ranks, files or random numbers."""
    if type(code) in (types.FunctionType, types.BuiltinFunctionType) and ownership.is_torchs(code):
        module = code.__module__ or ""
        if module.startswith(("torch.distributed.distributed_c10d", "torch._C._distributed")):
            if not code.__name__.startswith(("get_", "is_")):
                raise Uncacheable(f"it calls torch.distributed.{code.__name__}")
        elif _READS_THE_OUTSIDE.fullmatch(code.__name__) and not module.startswith(("torch._inductor", "torch._refs")):
            raise Uncacheable(f"it calls torch's {code.__name__}, whose result may differ from run to run")


def _is_sympys(kind: type) -> bool:
    return any(base.__module__ == "sympy.core.basic" for base in kind.__mro__)
