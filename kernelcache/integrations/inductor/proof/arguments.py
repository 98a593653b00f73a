"""What torch's key leaves out of a graph's arguments: their storage, and what is known of their symbols."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from kernelcache.errors import Uncacheable
from kernelcache.integrations.inductor.proof import ownership
from kernelcache.integrations.inductor.proof.values import Values

# For each ShapeEnv, the places in its list of the guards that came with a graph that was looked up after its passes.
_lowerings_guards: "weakref.WeakKeyDictionary[Any, set[int]]" = weakref.WeakKeyDictionary()


def lines_of(inputs: Sequence[Any], values: Values) -> Iterator[str]:
    """Yields a line for each argument that is more than a whole tensor with a storage of its own."""
    flat = [item for number, each in enumerate(inputs) for item in _with_inner_tensors(f"arg{number}", each)]
    first_of: dict[object, str] = {}
    for name, value in flat:
        if not isinstance(value, torch.Tensor):
            if value is not None and not isinstance(value, torch.Generator):
                yield f"{name}: {values.text_of(value, f'the argument {name}')}"
        elif notes := list(_notes_on(name, value, first_of, values)):
            yield f"{name}: {', '.join(notes)}"


def check_class(tensor: Any) -> None:
    """Raises Uncacheable for a tensor whose class, or that of one inside it, is not torch's."""
    for _, each in _with_inner_tensors("", tensor):
        if isinstance(each, torch.Tensor) and ownership.is_foreign_class(type(each)):
            raise Uncacheable(f"torch's key does not cover the Python of the tensor subclass {type(each).__qualname__}")


def symbols_of(shape_env: Any) -> list[str]:
    """Lists what is known of the symbols so far. The compile relies on it, and its graph repeats these guards."""
    if shape_env is None:
        return []
    lines = [f"{symbol}: in {known.lower}..{known.upper}" for symbol, known in shape_env.var_to_range.items()]
    lines += [f"{symbol}: is {other}" for symbol, other in shape_env.replacements.items()]
    # From 2.16, torch has no such class of symbols.
    lines += [f"{symbol}: is a size" for symbol in getattr(shape_env, "size_like", ())]
    of_graphs = _lowerings_guards.get(shape_env, ())
    lines += [f"guard {guard.expr}" for place, guard in enumerate(shape_env.guards) if place not in of_graphs]
    lines += [f"assertion {each.expr}" for some in shape_env.deferred_runtime_asserts.values() for each in some]
    return sorted({*lines, *(f"divisible {each}" for each in shape_env.divisible)})


def note_lowerings_guards(shape_env: Any, start: int) -> None:
    """Notes that the guards from `start` on are a graph's own. A compile and a hit spell them differently."""
    _lowerings_guards.setdefault(shape_env, set()).update(range(start, len(shape_env.guards)))


def hints_of(inputs: Sequence[Any]) -> list[str]:
    """Lists the sizes that Inductor tunes its code to. Whoever runs a bundled graph may never check its guards."""
    return [f"{each}: traced at {each.node.hint}" for each in inputs if isinstance(each, torch.SymInt)]


def check_guards_are_kept(guards: Sequence[Any], inputs: Sequence[Any]) -> None:
    """Raises Uncacheable if a compile has relied on something that its stored guards leave out.

    They speak only of the arguments that are sizes. A hit would not check a float that was baked in, now or later.
    """
    sizes = {each.node._expr for each in inputs if isinstance(each, torch.SymInt)}
    sizes |= {each.node.expr for each in inputs if isinstance(each, torch.SymInt)}
    for guard in guards:
        if others := guard.expr.free_symbols - sizes:
            what = "a size that is no argument" if all(each.is_integer for each in others) else "a float argument"
            raise Uncacheable(f"the value of {what} was baked into it")


def _with_inner_tensors(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    yield name, value
    if isinstance(value, torch.Tensor) and hasattr(value, "__tensor_flatten__"):
        for inner in value.__tensor_flatten__()[0]:
            yield from _with_inner_tensors(f"{name}.{inner}", getattr(value, inner))


def _notes_on(name: str, tensor: Any, first_of: dict[object, str], values: Values) -> Iterator[str]:
    """Yields what is special about a tensor. `first_of` has the first name of each tensor, base and storage."""
    values.devices.add(tensor.device)
    if (same := first_of.setdefault(("tensor", id(tensor)), name)) != name:
        yield f"the same as {same}"
    if tensor.requires_grad and not tensor.is_leaf:
        yield "not a leaf"
    if hasattr(tensor, "__tensor_flatten__"):
        yield type(tensor).__name__
        if mesh := getattr(tensor, "device_mesh", None):
            yield f"{[values.text_of(each, name) for each in tensor.placements]} in {values.text_of(mesh, name)}"
        return
    if tensor.layout != torch.strided:
        return
    if (offset := str(tensor.storage_offset())) != "0":
        yield f"offset {offset}"
    storage = tensor.untyped_storage()
    if (owner := first_of.setdefault(StorageWeakRef(storage), name)) != name:
        yield f"in the storage of {owner}, of {storage.nbytes()} bytes"
    if (base := tensor._base) is not None and owner != name:
        first = first_of.setdefault(("tensor", id(base)), f"the base of {name}")
        yield f"a view of {first}, {base.dtype}{list(base.shape)} {base.stride()} {base.storage_offset()}"
    elif base is not None:
        first_of.setdefault(("tensor", id(base)), f"the base of {name}")
    if getattr(tensor, "constant", None) is not None:
        yield f"constant {values.text_of(tensor.constant, name)}"
