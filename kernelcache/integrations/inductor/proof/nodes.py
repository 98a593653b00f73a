"""What torch's key leaves out of a graph and of the graphs inside it. Of what a node calls, it has only the name."""

import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from kernelcache.errors import Cause, Uncacheable
from kernelcache.integrations.inductor.proof import arguments, ownership, ranks
from kernelcache.integrations.inductor.proof.captured import PLAIN
from kernelcache.integrations.inductor.proof.values import Values

# What a node notes of where it came from. Torch's own code puts these only into comments and names.
_ORIGIN_NOTES = (
    *("stack_trace", "nn_module_stack", "source_fn_stack", "fwd_nn_module_stack", "fwd_source_fn_stack"),
    *("from_node", "seq_nr", "torch_fn", "original_aten", "desc"),
)
# The others follow from the graph's text and its arguments, or count the process's earlier work.
_HARMLESS_NOTES = frozenset(
    (
        *(*_ORIGIN_NOTES, "creation_timestamp", "mutation_region_id"),
        *("val", "example_value", "tensor_meta", "tensor_dict", "grapharg", "eager_input_vals", "unbacked_bindings"),
        *("dynamo_flat_name_to_original_fqn", "dynamo_compile_id", "backend_id", "ac_graph_id", "partitioner_tag"),
        *("is_gradient_acc", "is_wrapped", "user_cache_hash", "_dynamo_source", "graph_signature"),
        *("output_stack_traces", "grad_fn_seq_nr", "fake_mode", "tracing_context", "fake_result", "locals_to_steal"),
    )
)
# Lowering reads these of them, and a pass can have set them to anything.
_READ_BY_LOWERING = ("val", "example_value", "eager_input_vals", "tensor_meta", "unbacked_bindings", "desc")
_NAMED_BY_THE_TEXT = (*ownership.OPS, types.FunctionType, types.BuiltinFunctionType)
# Torch lets these into a graph as they are.
_TRUSTED_LIBRARIES = ("einops",)
_KERNEL_SETTINGS = ("keys", "restore_value", "reset_to_zero")


def lines_of(module: Any, values: Values, *, is_traced: bool) -> Iterator[str]:
    """Yields a line for each node that has more to it than its text.

    `is_traced` says that AOTAutograd has traced the graph. Until then it may call Python that no key covers. `values`
    must have described the compiler's foreign code already.
    """
    if note := next(filter(values.is_named, _ORIGIN_NOTES), None):
        raise Uncacheable(f"foreign code in the compiler reads {note}, which torch's key leaves out")
    for path, part in module.named_modules():
        if isinstance(part, torch.fx.GraphModule):
            prefix = f"{path}." if path else ""
            yield from _notes(f"{prefix}graph", part.meta or {}, values)
            for number, node in enumerate(part.graph.nodes):
                # A name may be that of the user's variable, which torch can leave out of its key.
                yield from _lines_of_node(f"{prefix}node{number}", node, part, values, is_traced)


def check_calls_are_named(module: Any) -> None:
    """Raises Uncacheable if a node calls what its text does not name, as a pattern's handler that holds its match."""
    for part in module.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            if node.op == "call_function" and not isinstance(node.target, _NAMED_BY_THE_TEXT):
                raise Uncacheable(f"a pass has left it a call of {ownership.name_of(node.target)}, which is no op")


def lines_after_passes(module: Any, values: Values) -> Iterator[str]:
    """Yields what no longer follows from a graph's text, once passes that are in no key have edited it."""
    for path, part in module.named_modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            name = f"{path}.{node.name}" if path else node.name
            for each in _leaves((node.args, node.kwargs)):
                if not isinstance(each, (*PLAIN, *ownership.OPS, torch.fx.Node, slice)):
                    yield f"{name}: takes {values.text_of(each, f'an argument of {node.name}')}"
            for note in filter(node.meta.__contains__, _READ_BY_LOWERING):
                yield f"{name}.{note}: {_text_of_note(node.meta[note], values)}"


def _text_of_note(note: Any, values: Values) -> str:
    if isinstance(note, torch.Tensor):
        return f"{_layout_of(note)}{' view' * note._is_view()}"
    if isinstance(note, dict):
        return _text_of_note(list(note.items()), values)
    if isinstance(note, list | tuple):
        return f"({', '.join(_text_of_note(each, values) for each in note)})"
    return values.text_of(note, "a note of one of its nodes")


def _lines_of_node(name: str, node: Any, owner: Any, values: Values, is_traced: bool) -> Iterator[str]:
    results = list(_leaves(node.meta.get("val", node.meta.get("example_value"))))
    for result in results:
        if isinstance(result, torch.Tensor):
            values.devices.add(result.device)
            if type(result) is not torch._subclasses.FakeTensor:
                arguments.check_class(result)
                values.is_distributed |= hasattr(result, "device_mesh")
    yield from _notes(name, node.meta, values)
    if node.op in ("get_attr", "call_module"):
        yield from _attribute(name, node, owner, values, is_traced)
    called = [node.target] if node.op == "call_function" else []
    for each in (*called, *_leaves((node.args, node.kwargs))):
        if ownership.is_custom_op(each):
            yield f"{name}: {values.custom_op(each, has_results=True)} gives {[*map(_layout_of, results)]}"
        elif isinstance(each, ownership.OPS):
            values.is_distributed |= ranks.is_collective(each)
        elif callable(each) and not isinstance(each, torch.fx.Node):
            yield from _function(name, each, values)
    if "kernel_idx" in node.kwargs:
        yield f"{name}: {_triton_kernel(node.kwargs['kernel_idx'])}"


def _function(name: str, function: Any, values: Values) -> Iterator[str]:
    module = str(getattr(function, "__module__", ""))
    values.is_distributed |= module.startswith("torch.distributed")
    if (foreign := ownership.foreign_code_in(function)) is not None:
        library = module.partition(".")[0]
        if library not in _TRUSTED_LIBRARIES:
            raise Uncacheable(f"torch's key does not cover the Python of {ownership.name_of(foreign)}, which it calls")
        yield f"{name}: {library} {sys.modules[library].__version__}"
    elif getattr(function, "__closure__", None) and "<locals>" in function.__qualname__:
        # Dynamo makes such functions to hold what is not a tensor, as a DTensor's placements.
        yield f"{name}: {values.text_of(function, function.__name__)}"


def _attribute(name: str, node: Any, owner: Any, values: Values, is_traced: bool) -> Iterator[str]:
    """Describes a constant, or a module that is called whole."""
    *path, last = node.target.split(".")
    holder = functools.reduce(getattr, path, owner)
    value = getattr(holder, last)
    if isinstance(value, torch.fx.GraphModule):
        return
    if isinstance(value, torch.Tensor):
        arguments.check_class(value)
        # AOTAutograd makes arguments of these, and the key of a traced graph has its constants' elements.
        if is_traced or last in holder._parameters or last in holder._buffers:
            if type(value) is torch.Tensor and value.device.type == "cpu" and torch.cuda.is_initialized():
                yield f"{name}: pinned {value.is_pinned()}"
            return
    yield f"{name}: {values.text_of(value, f'its constant {last}')}"


def _notes(name: str, notes: dict[str, Any], values: Values) -> Iterator[str]:
    """Yields the notes that steer the compile, such as what to recompute, or an annotation of the user's."""
    for note in sorted(notes.keys() - _HARMLESS_NOTES):
        yield f"{name}.{note}: {values.text_of(notes[note], f'its note {note}')}"


def _triton_kernel(index: int) -> str:
    """Describes what torch's key lacks of a user's Triton kernel. Raises Uncacheable if ranks may time it together."""
    kernel = torch._higher_order_ops.triton_kernel_wrap.kernel_side_table.get_kernel(index)
    configs = getattr(kernel, "configs", ())
    if len(configs) > 1 and torch._inductor.config.triton.autotune_at_compile_time:
        raise Uncacheable(
            "a Triton kernel of the user's is timed while it compiles, and may wait for another rank", Cause.COLLECTIVE
        )
    function = kernel.fn if configs else kernel
    unspecialized = [getattr(function, each, None) for each in ("do_not_specialize", "do_not_specialize_on_alignment")]
    settings = [getattr(kernel, each, None) for each in _KERNEL_SETTINGS]
    return f"{[str(each) for each in configs]} {settings} {unspecialized}"


def _layout_of(result: Any) -> str:
    if not isinstance(result, torch.Tensor):
        return repr(result) if type(result) in PLAIN else type(result).__name__
    strides = (result.stride(), result.storage_offset()) if result.layout == torch.strided else result.layout
    return f"{result.dtype}{list(result.shape)} {strides} {result.device}"


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each)
    else:
        yield value
