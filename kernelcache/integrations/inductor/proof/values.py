"""Describes torch's objects, and the foreign code that holds them."""

import re
import sys
import types
from typing import Any

import torch

from kernelcache.entries.key import digest
from kernelcache.integrations.common import Uncacheable
from kernelcache.integrations.inductor.proof import modules, ownership, ranks
from kernelcache.integrations.inductor.proof.captured import Describer

_NAMED_BY_THEIR_TEXT = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, torch.qscheme)
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
# What these of torch's functions return is not settled by their arguments.
_READS_THE_OUTSIDE = re.compile(r"load|from_file|rand(n|int|perm)?(_like)?|(initial_)?seed|mem_get_info|memory_\w+")
# Under these tags an op gets the strides that it was traced with, so its traced results are all that can come of it.
_OTHER_STRIDES = ("flexible_layout", "needs_contiguous_strides")
_MAX_ELEMENTS = 1 << 20


class Values:
    """Describes the values of one graph's compile, and notes what they depend on."""

    def __init__(self) -> None:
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

    def may_call(self, method: str) -> bool:
        """Whether any code described so far has a name."""
        return method in self._describer.names

    def _special(self, value: Any) -> str | None:
        kind = type(value)
        if issubclass(kind, _NAMED_BY_THEIR_TEXT + _SYMBOLS) or _is_sympys(kind):
            return str(value)
        if issubclass(kind, ownership.OPS):
            return self._op(value)
        if issubclass(kind, torch.Tensor):
            return _tensor(value)
        if text := ranks.text_of(value):
            self.is_distributed = True
            return text
        if modules.is_torchs_table(value):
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

    def _op(self, op: Any) -> str:
        """Names one of torch's ops. A custom one is described by all that Inductor can learn of it."""
        if not ownership.is_custom_op(op):
            self.is_distributed |= ranks.is_collective(op)
            return str(op)
        if isinstance(op, torch._ops.HigherOrderOperator):
            raise Uncacheable(f"it has the higher-order op {op.name()}, which is not torch's")
        packet = getattr(op, "overloadpacket", op)
        overloads = [getattr(packet, name) for name in packet.overloads()]
        described = [f"{each._schema} {sorted(map(str, each.tags))}" for each in overloads]
        entries = [(table, entry) for each in overloads for table, entry in _registered_for(each)]
        self.has_foreign_code |= bool(entries)
        return f"{op} {digest(repr((described, self._describer.text_of(entries))).encode())[5:21]}"


def _registered_for(op: Any) -> list[tuple[str, object]]:
    """Lists what Inductor's tables have for a custom op, but for what Inductor itself adds at the op's first use."""
    lowering = sys.modules["torch._inductor.lowering"]
    tables = {
        "lowering": lowering.lowerings,
        "user's lowering": getattr(lowering, "user_lowerings", {}),
        "decomposition": sys.modules["torch._inductor.decomposition"].decompositions,
    }
    found = [(name, table[op]) for name, table in tables.items() if op in table]
    found = [(name, entry) for name, entry in found if not getattr(entry, "_is_fallback_handler", False)]
    if ownership.foreign_code_in(constraint := lowering._maybe_layout_constraints.get(op)) is not None:
        found.append(("layout constraint", constraint))
    default = torch._functorch.config.custom_op_default_layout_constraint
    if default in _OTHER_STRIDES or any(tag.name in _OTHER_STRIDES for tag in op.tags):
        fakes = torch._library.simple_registry.singleton.find(op._name).fake_impl
        custom = torch._library.custom_ops.OPDEFS.get(op._name)
        if not (fake := custom._abstract_fn if custom else fakes.kernel and fakes.kernel.func):
            raise Uncacheable(f"{op} takes any strides, and its fake results come from native code")
        found.append(("fake", fake))
    return found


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
