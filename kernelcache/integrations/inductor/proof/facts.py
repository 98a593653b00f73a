"""Proof: the facts that decide one graph's compile, gathered before the lookup and checked again after the compile."""

import re
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kernelcache.entries.key import digest
from kernelcache.errors import Cause, Uncacheable
from kernelcache.integrations.inductor.proof import (
    arguments,
    compiles,
    dispatcher,
    modules,
    nodes,
    ownership,
    process,
    ranks,
)
from kernelcache.integrations.inductor.proof.values import Values
from kernelcache.integrations.inductor.torch_state import TOOLCHAIN, setting

# The last version that the proof was checked against. A later one may have further inputs, or lay a graph out anew.
_NEWEST = (2, 16)
_ONLY_FOR_TRACING = re.compile("sdp|autocast")
# vLLM patches these, and none has a say in the code of a traced graph. The first two are called only before it is
# traced. The others return nothing, and the code asks for its stream when it runs.
_NO_SAY_AFTER_TRACING = (
    "torch._functorch._aot_autograd.autograd_cache.autograd_cache_key",
    "torch._inductor.standalone_compile.FakeTensorMode",
    "torch.cuda.set_stream",
    "torch._dynamo.device_interface.CudaInterface.set_stream",
)
# What was known of a ShapeEnv's symbols at the first lookup of each level. The guards that are added after that are
# the graphs' own, and are spelt one way after a compile and another after a hit.
_symbols: "weakref.WeakKeyDictionary[Any, dict[bool, list[str]]]" = weakref.WeakKeyDictionary()


class Proof:
    """All that a compile depends on besides torch's key. Making one raises Uncacheable if something is not known.

    `is_traced` says that it is for an FX graph, and not for an AOTAutograd entry.
    """

    def __init__(self, module: Any, inputs: Sequence[Any], *, is_traced: bool, is_backward: bool = False) -> None:
        if tuple(map(int, torch.__version__.split(".")[:2])) > _NEWEST:
            raise Uncacheable(
                f"only kernels are shared from {TOOLCHAIN}, which is newer than kernelcache knows", Cause.UNSUPPORTED
            )
        if reason := ranks.reason_to_compile_together():
            raise Uncacheable(reason, Cause.COLLECTIVE)
        if is_traced:
            compiles.look_again()
        else:
            # Its compile has only just begun, with a look at torch's modules.
            _check_can_skip_tracing(inputs)
        self._shape_env = shape_env = torch._inductor.codecache.FxGraphCache._get_shape_env()
        values = Values(is_traced=is_traced)
        facts = {
            "arguments": list(arguments.lines_of(inputs, values)),
            "symbols": _symbols_of(shape_env, inputs, is_traced=is_traced),
            "switches": process.switches(),
            "patches": [*_foreign_code(values, is_traced=is_traced), *sorted(_stale_decompositions(values))],
            "stages": list(_stages(values, is_traced=is_traced)),
            "process": [*process.modes(values), *process.settings(values), *process.variables(), *process.versions()],
        }
        added = (item for item in modules.foreign_code(added=True) if values.is_named(item[0].rpartition(".")[2]))
        facts["patches"] += [f"{place}: {values.text_of(code, f'the code in {place}')}" for place, code in added]
        facts["nodes"] = list(nodes.lines_of(getattr(module, "gm", module), values, is_traced=is_traced))
        if compiles.is_after_its_passes():
            facts["nodes"] += nodes.lines_after_passes(module, values)
        if is_backward:
            # The graph may overwrite these. There are none if the first backward pass retains its graph.
            facts["arguments"].append(f"donated: {torch._inductor.utils.get_donated_idxs() or []}")
        facts["device"] = list(process.devices(values.devices))
        # Foreign code can ask for the rank, and write it into any graph.
        facts["ranks"] = ranks.place() if values.is_distributed or values.has_foreign_code else []
        # By heading, as a miss is explained.
        self.facts = {heading: "\n".join(lines) for heading, lines in facts.items()}
        self.id = digest(ascii(self.facts).encode())
        self.modules = modules.digests()
        self._state = [line for line in facts["switches"] if not _ONLY_FOR_TRACING.search(line)]
        self._state += [*facts["patches"], *process.variables()]
        self._inputs = [each for each in inputs if isinstance(each, torch.SymInt)]
        self._guards_before = len(shape_env.guards) if shape_env else 0
        self._collectives_before = ranks.collectives_so_far()

    def changes_since(self, other: "Proof") -> list[str]:
        """Names what has changed in the compiler, as far as it matters to a graph that has been traced."""
        changed = {line.partition(": ")[0] for line in {*self._state} ^ {*other._state}}
        both = self.modules.keys() & other.modules.keys()
        return sorted(
            changed | {name for name in both if self.modules[name].rstrip("?") != other.modules[name].rstrip("?")}
        )

    def check_compile(self) -> None:
        """Raises Uncacheable if the compile has done something that a hit would not do."""
        if ranks.collectives_so_far() != self._collectives_before:
            raise Uncacheable("a collective ran while it compiled, so the ranks compile together", Cause.COLLECTIVE)
        if self._shape_env:
            arguments.check_guards_are_kept(self._shape_env.guards[self._guards_before :], self._inputs)
        # The modules that the compile has imported count too, in case a reader has changed one.
        compiles.look_again()
        self.modules = modules.digests() | self.modules


def _check_can_skip_tracing(inputs: Sequence[Any]) -> None:
    if setting("_functorch.config.bundled_autograd_cache") or setting("_dynamo.config.caching_precompile"):
        raise Uncacheable("bundled_autograd_cache is set", Cause.UNSUPPORTED)
    if not (compile := compiles.current()) or compile.given is None:
        raise Uncacheable("it is not compiled by Inductor's compile_fx", Cause.UNSUPPORTED)
    for each in inputs:
        arguments.check_class(each)


def _symbols_of(shape_env: Any, inputs: Sequence[Any], *, is_traced: bool) -> list[str]:
    if compiles.is_after_its_passes():
        # The pieces of one model share a ShapeEnv, and a pass over any of them may have added to it.
        return [*arguments.symbols_of(shape_env), *arguments.hints_of(inputs)]
    known = _symbols.setdefault(shape_env, {}) if shape_env else {}
    return known.get(is_traced) or known.setdefault(is_traced, arguments.symbols_of(shape_env))


def _foreign_code(values: Values, *, is_traced: bool) -> Iterator[str]:
    dispatcher.check_kernels_are_torchs()
    for place, code in (*modules.foreign_code(), *dispatcher.foreign_python_kernels()):
        if is_traced and place in _NO_SAY_AFTER_TRACING:
            continue
        values.has_foreign_code = True
        yield f"{place}: {values.text_of(code, f'the code in {place}')}"


def _stale_decompositions(values: Values) -> Iterator[str]:
    """Yields where the table that Inductor uses differs from the one that is registered. It copies that only once."""
    module = torch._inductor.decomposition
    registered, in_use = module.decompositions | module.extra_random_decomps, module.select_decomp_table()
    for op in () if in_use is module.decompositions else registered.keys() | in_use.keys():
        old, new = in_use.get(op), registered.get(op)
        # What torch's later imports register is missing there too, in a cold process alone.
        if old is not new and (old is not None or ownership.foreign_code_in(new) is not None):
            yield f"the decomposition in use for {op}: {values.text_of(old, f'the decomposition of {op}')}"


def _stages(values: Values, *, is_traced: bool) -> Iterator[str]:
    """Yields what the job has passed to `compile_fx`. A traced graph has been through all of that but the lookup."""
    compile = compiles.current()
    for name, given in (compile.given or {}).items() if compile and not is_traced else ():
        if isinstance(given, dict):
            given = sorted(((str(op), code) for op, code in given.items()), key=lambda item: item[0])
        yield f"{name}: {values.text_of(given, f'the {name} that compile_fx was given')}"
