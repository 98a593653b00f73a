"""Executable: a function traced for one signature, with its kernels for one target."""

import sys
import time
from collections.abc import Callable, Container, Hashable, Mapping
from functools import partial
from itertools import zip_longest
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from kernelcache.compilers.targets import is_cuda
from kernelcache.entries.entry import Entry
from kernelcache.errors import ArgumentError
from kernelcache.jitting import dynamo, layouts
from kernelcache.jitting.calls import Call, Parameters
from kernelcache.jitting.devices.cpu import CPU
from kernelcache.jitting.devices.cuda import current_device
from kernelcache.jitting.devices.device import Device
from kernelcache.jitting.devices.uploads import uploaded
from kernelcache.jitting.kernels import Kernels
from kernelcache.jitting.layouts import Layout
from kernelcache.jitting.planning.plan import Launch, Plan, make_plan
from kernelcache.jitting.runner import Runner
from kernelcache.jitting.shortcuts import MISS, Shortcuts
from kernelcache.jitting.state.rule import AliasesChanged, WatchedTrace
from kernelcache.jitting.tracing.host import TypesChanged
from kernelcache.jitting.tracing.libraries import library_of_array
from kernelcache.jitting.tracing.spec import Spec
from kernelcache.jitting.tracing.trace import ArrayResult, NumberResult
from kernelcache.jitting.tracing.trees import map_arguments, map_leaves
from kernelcache.support.imports import late
from kernelcache.support.job_signals import passed_on
from kernelcache.support.table import Table

if TYPE_CHECKING:
    from kernelcache.jitting.planning import dot
else:
    dot = late("kernelcache.jitting.planning.dot")

# Layouts kept for one signature. Most programs have one.
_LAYOUTS = 64


class Executable:
    """Made by `fn.compile(...)`. Call it with any arrays of the shapes and dtypes that it was compiled for."""

    def __init__(self, watched: WatchedTrace, call: Call, parameters: Parameters, kernels: Kernels) -> None:
        self._watched = watched
        self._trace, self._reads, _ = watched
        self._signature = call.signature
        self._parameters = parameters
        self._kernels = kernels
        self._counters = kernels.cache.events.counters
        self._layouts: Table[layouts.Strides, Layout] = Table(_LAYOUTS)
        # By layout, by device and by which arguments overlap.
        self._runners: Table[tuple[Layout, Device, tuple[int, ...]], Runner] = Table(_LAYOUTS)
        self._shortcuts = Shortcuts()
        self._last_run_seconds: float | None = None
        arrays = [
            Spec(node.shape, node.dtype) if at in call.to_copy else array
            for at, (array, node) in enumerate(zip(call.arrays, self._trace.graph.inputs))
        ]
        first = self._layout(arrays, layouts.strides_of(arrays))
        self._plan, self._strides = first.plan, first.strides
        kernels.obtain(self._plan)

    def __repr__(self) -> str:
        return f"<Executable {self._kernels.name} for {self.target}, {self.launch_count} launches>"

    @property
    def signature(self) -> str:
        """The kernels and library calls as text, free of sizes, numbers, names and the target."""
        steps = [
            "\n".join(f"{part}: {text}".replace("\n", "; ") for part, text in step.kernel.signature().items())
            if isinstance(step, Launch)
            else f"matmul: {step.result.dtype}"
            for step in self._plan.computing_steps
        ]
        return "\n\n".join(steps)

    @property
    def target(self) -> str:
        """What its kernels were compiled for."""
        return self._kernels.target

    @property
    def node_count(self) -> int:
        """The nodes of the traced graph: arguments, numbers, views and ops."""
        return len(self._trace.graph.nodes)

    @property
    def launch_count(self) -> int:
        """The fused kernels and matrix products of one call."""
        return len(self._plan.computing_steps)

    @property
    def fusions(self) -> tuple[tuple[str, ...], ...]:
        """The ops of each fused kernel, in the order of the launches."""
        return tuple(launch.kernel.ops for launch in self._plan.launches)

    @property
    def out_specs(self) -> tuple[Spec, ...]:
        """The arrays among the results, in order."""
        return tuple(Spec(node.shape, node.dtype) for node in self._trace.graph.outputs)

    @property
    def cache_hit(self) -> bool:
        """True if none of its kernels had to be compiled."""
        return not self._kernels.compiled_any

    @property
    def timings(self) -> Mapping[str, float]:
        """Seconds spent so far on `trace`, `lookup`, `compile` and `load`. Loading waits for the first call."""
        return MappingProxyType(dict(self._kernels.timings))

    @property
    def last_run_seconds(self) -> float | None:
        """The latest call's launches, or None before the first. On a GPU, the time to queue them."""
        return self._last_run_seconds

    @property
    def entries(self) -> tuple[Entry, ...]:
        """The cache entry of each distinct kernel."""
        return tuple(self._kernels.entries.values())

    def dot(self) -> str:
        """The graph in Graphviz's DOT language, with a box around each launch."""
        return dot.to_dot(make_plan(self._trace.graph, self._strides), self._kernels.name)

    @dynamo.breaks_graph
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the kernels on arguments with the signature that it was compiled for."""
        if dynamo.MODULE in sys.modules:
            return dynamo.unseen(self._call, args, kwargs)
        return self._call(args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = self._parameters.arranged(args, kwargs)
        started = time.perf_counter()
        if (result := self._shortcuts.run(args, kwargs)) is MISS:
            run = self._bind_checked(self._parameters.read(args, kwargs), self._shortcuts)
            self._reads.write_again()
            return run()
        self._last_run_seconds = time.perf_counter() - started
        return result

    def bind(self, /, *args: Any, **kwargs: Any) -> Callable[[], Any]:
        """Checks the arguments once, and returns a function that runs on those buffers and numbers.

        torch tensors are checked at each run too, since they can be given other memory in place.
        """
        call = self._parameters.read(*self._parameters.arranged(args, kwargs))
        run = self._bind_checked(call, None)
        if call.library.is_mutable:
            [(args, kwargs)], _ = map_arguments([("", (args, kwargs))], call.objects, lambda leaf, _: leaf)
            return partial(self, *args, **kwargs)

        def bound() -> Any:
            self._check_state()
            self._reads.write_again()
            return run()

        return bound

    def _check_state(self) -> None:
        if cause := self._reads.changed():
            raise ArgumentError(
                f"{self._kernels.name} reads {cause}, which may have changed since it was compiled; "
                "pass that value as an argument, call the jitted function itself, or after a change compile it again"
            )

    def _bind_checked(self, call: Call, shortcuts: Shortcuts | None) -> Callable[[], Any]:
        if call.signature != self._signature:
            raise ArgumentError(self._misfit(call.signature))
        self._check_state()
        try:
            return self._bind(call, shortcuts)
        except AliasesChanged:
            raise ArgumentError(
                f"{self._kernels.name} asks whether two arguments are one array, and the answer has changed; "
                "compile it again with these arrays"
            ) from None
        except TypesChanged:
            raise ArgumentError(
                f"with these numbers an expression in {self._kernels.name} changes type, as 2 ** -t does; "
                "compile it again with them"
            ) from None

    def _bind(self, call: Call, shortcuts: Shortcuts | None = None) -> Callable[[], Any]:
        """Checks a call's arrays, and returns a function that runs it. A repeated call is added to `shortcuts`."""
        if call.has_specs:
            raise ArgumentError("a Spec or a meta tensor can be compiled for but not run on; pass real arrays")
        values = self._watched.values_for(call)
        arrays, device = call.arrays, call.device or (current_device() if is_cuda(self.target) else CPU)
        if call.to_copy:
            return self._bind_with_copies(call, device)
        strides = layouts.strides_of(arrays)
        layout = self._layouts.get(strides) or self._layout(arrays, strides)
        self._check(arrays, layout.written)
        addresses = [device.address(array) for array in arrays]
        for index, (address, itemsize) in enumerate(zip(addresses, layout.itemsizes)):
            if address % itemsize and 0 not in arrays[index].shape:
                raise layouts.misaligned(self._trace.graph.input_names[index])
        shared = layouts.overlapping(addresses, layout.extents, layout.written) if layout.written else ()
        runner = self._runners.get((layout, device, shared)) or self._runner(layout, device, shared)
        # At ever longer intervals, so that calls which keep missing their shortcuts do not keep paying for new ones.
        is_due = runner.runs.bit_count() == 1 and self._parameters.stays_on(device, call)
        # A shortcut does not check whether two containers are one.
        if shortcuts is not None and is_due and len(self._watched.containers_it_may_compare(call)) < 2:
            shortcuts.add(call, self._watched, layout, runner, self._counters)

        def run() -> Any:
            started = time.perf_counter()
            if call.library.mark_written:
                call.library.mark_written([arrays[index] for index in layout.written])
            outputs = runner.run(arrays, values)
            if self._last_run_seconds is not None:
                # The first run's kernels were counted when they were looked up.
                self._counters.memory_hits += runner.kernel_count
            self._last_run_seconds = time.perf_counter() - started
            results = self._trace.results
            if type(results) is ArrayResult:
                return _result(results, outputs, values, device)
            return map_leaves(results, lambda leaf, _: _result(leaf, outputs, values, device))

        return run

    def _bind_with_copies(self, call: Call, device: Device) -> Callable[[], Any]:
        for index in set(call.to_copy).intersection(self._plan.written):
            raise ArgumentError(
                f"`{self._trace.graph.input_names[index]}` is changed in place, which would change only its copy "
                f"on {device}; keep it there as a CuPy array or a torch tensor"
            )
        self._check(call.arrays, ())

        def run() -> Any:
            with device.current():
                on_host = {id(call.arrays[at]): call.arrays[at] for at in call.to_copy}
                copies = {identity: device.copy_in(each) for identity, each in on_host.items()}
            arrays = [copies.get(id(each), each) for each in call.arrays]
            return self._bind(call._replace(arrays=arrays, to_copy=()))()

        return run

    @passed_on
    def _layout(self, arrays: list[Any], strides: layouts.Strides) -> Layout:
        with self._kernels.timed("trace"):
            return self._layouts.insert(strides, Layout(self._trace.graph, arrays, strides, self._kernels.plan))

    def _check(self, arrays: list[Any], written: Container[int]) -> None:
        for index, array in enumerate(arrays):
            if fault := library_of_array(array).fault(array, index in written):
                raise ArgumentError(f"`{self._trace.graph.input_names[index]}` {fault}")

    @passed_on
    def _runner(self, layout: Layout, device: Device, shared: tuple[int, ...]) -> Runner:
        graph, kernels = self._trace.graph, self._kernels
        if not device.runs(self.target):
            raise ArgumentError(f"{kernels.name} was compiled for {self.target}, which does not run on {device}")
        with kernels.timed("trace"):
            plan: Plan = make_plan(graph, layout.strides, shared) if shared else layout.plan
        kernels.obtain(plan)
        with device.current():
            constants = [uploaded(values, device) for values in graph.constants]
            runner = Runner(plan, kernels, device, len(graph.inputs), constants)
        return self._runners.insert((layout, device, shared), runner)

    def _misfit(self, signature: tuple[Hashable, ...]) -> str:
        wanted, given = next(pair for pair in zip_longest(self._signature, signature) if pair[0] != pair[1])
        return (
            f"{self._kernels.name} was compiled for {_described(wanted)}, but was given {_described(given)}; "
            "call the jitted function itself to have it traced again"
        )


def _result(leaf: Any, outputs: list[Any], values: list[Any], device: Device) -> Any:
    if type(leaf) is ArrayResult:
        array = outputs[leaf.position]
        return array[()] if leaf.is_scalar and device is CPU else array
    return values[leaf.slot] if type(leaf) is NumberResult else leaf


def _described(token: Any) -> str:
    match token:
        case ("array", shape, dtype):
            return f"an array of {dtype} with shape {shape}"
        case ("number", kind):
            return f"a number of type {kind.__name__}"
        case ("container", kind, contents):
            return f"a {kind.__name__} of {contents}"
        case ("again", _):
            return "an object that is in the arguments twice"
        case ("keyword", name):
            return f"the keyword {name}"
        case ("static", value):
            return f"the static value {value if isinstance(value, str) else value[1]!r}"
    return "no further argument"
