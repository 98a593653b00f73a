"""Both sides of a launch on the CPU: the integers that Python packs once, and the C that unpacks them.

A call passes those and a tuple of NumPy arrays and scalars, whose addresses and values the C reads from the objects.

Threads are started for one call and joined before it returns, so there is no pool for a fork to break. They share
out a loop that is neither reduced nor scattered along, or else the parts of a whole array's reduction, which depend
on its shape alone. So no result depends on how many threads there are.
"""

import math
import os
import struct

from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from kernelcache.jitting.codegen import c_python, scalars
from kernelcache.jitting.codegen.dialect import DENSE
from kernelcache.jitting.planning.geometry import Geometry
from kernelcache.jitting.planning.kernel import Kernel
from kernelcache.jitting.tracing.ops import COSTLY, REDUCTIONS
from kernelcache.support.threads import usable_cores
from kernelcache.support.units import tidy

# Appended to a kernel's symbol for its AVX-512 variant.
WIDE = "_wide"
# NumPy has asked the CPU already, which in a virtual machine is slow.
HAS_AVX512 = all(__cpu_features__.get(f"AVX512{name}") for name in ("F", "DQ", "BW", "VL"))
# In elements. A shorter loop would be mostly that variant's remainder.
_WIDE_FROM = 64
_MAX_THREADS = _MAX_PARTS = 64
# In additions for each element. The sum is some 100 µs of work, which is twice what starting a thread costs.
WORK_PER_THREAD = 8_000_000
# Less than a microsecond, for which it is not worth releasing the GIL.
_BRIEF_WORK = 5000
_ARRAY_WORK, _COSTLY_WORK = 4, 20
# Several each, so that a thread on a busy core holds nothing up.
_CHUNKS_PER_THREAD = 8
# In elements. A shorter run along memory would share cache lines with another thread's.
_SHORTEST_RUN = 64

_TYPES = """typedef struct { long long dense, wide, brief, threads, length, chunk, parts, words[]; } kc_launch;
typedef struct { const kc_launch* launch; char** objects; long long next, *partials; } kc_job;
int pthread_create(void**, const void*, void* (*)(void*), void*);
int pthread_join(void*, void**);
#define KC_PAYLOAD(type, at) (*(type*)(job->objects[at] + kc_python.payload))
#define KC_ARRAY(at) ((void*)(KC_PAYLOAD(char*, at) + words[2 * at] + from * words[2 * at + 1]))
#define KC_SIZE(at) (words[at] < 0 ? count : words[at])"""
# The parts of a split reduction each leave their results, and a last step over no elements gathers those.
_RUN = """static __attribute__((noinline)) void
kc_step(const kc_job* job, long long from, long long count, long long part) {{
  const kc_launch* launch = job->launch;
  const long long* words = launch->words;
  ({variant})({arguments});
}}
static void* kc_work(void* given) {{
  kc_job* job = given;
  const long long length = job->launch->length, chunk = job->launch->chunk;
  for (long long part, from; (from = chunk * (part = __atomic_fetch_add(&job->next, 1, __ATOMIC_RELAXED))) < length;)
    kc_step(job, from, length - from < chunk ? length - from : chunk, job->launch->parts ? part : -1);
  return 0;
}}
static void* kc_run(char* packed, char* tuple) {{
  const kc_launch* launch = (const kc_launch*)(packed + kc_python.bytes);
  long long partials[{partials}];
  kc_job job = {{ launch, (char**)(tuple + kc_python.items), 0, partials }};
  void *threads[{threads}], *state = launch->brief ? 0 : kc_python.release_gil();
  int started = 0;
  while (started + 1 < launch->threads && !pthread_create(&threads[started], 0, kc_work, &job)) started++;
  kc_work(&job);
  while (started) pthread_join(threads[--started], 0);
  if (launch->parts) kc_step(&job, 0, 0, -1);
  if (state) kc_python.take_gil(state);
  return kc_python.new_bool(1);
}}"""


def partial_results(kernel: Kernel) -> int:
    """Returns how many results each part of a split reduction leaves, or 0 if the kernel is never split.

    It can be split if it has one row, and goes over that once.
    """
    if kernel.row_rank or not kernel.reduced or kernel.in_order or kernel.scattered is not None:
        return 0
    passes = kernel.passes()
    if max(passes) != 1 or any(passes[value] and kernel.spans_row(array) for array, value in kernel.stores):
        return 0
    return sum([value.op in REDUCTIONS for value in kernel.values])


def caller(kernel: Kernel, symbol: str, *, has_wide: bool) -> list[str]:
    """Returns the C that unpacks a call's arguments, runs the kernel on its threads, and offers that to Python."""
    arrays, partials = len(kernel.arrays), partial_results(kernel)
    strides_at = 2 * arrays + kernel.rank
    strides = sum([len(array.loops) for array in kernel.arrays]) + 2 * sum(kernel.tables.values())
    arguments = [
        *[f"KC_ARRAY({at})" for at in range(arrays)],
        *[
            scalars.loaded(dtype, f"KC_PAYLOAD({scalars.STORED_TYPES[dtype]}, {at})")
            for at, dtype in enumerate(kernel.numbers, arrays)
        ],
        *[f"KC_SIZE({at})" for at in range(2 * arrays, strides_at)],
        *[f"words[{strides_at + at}]" for at in range(strides)],
        *[f"words[{2 * arrays + loop}] < 0 ? from : 0" for loop in kernel.counted_loops],
    ]
    if partials:
        arguments += "part", "launch->parts", "(long long)job->partials"
    variant = f"launch->dense ? {symbol}{DENSE} : {symbol}"
    if has_wide:
        variant = f"KC_HAS_WIDE && launch->wide ? {symbol}{WIDE}{DENSE} : {variant}"
    run = _RUN.format(
        variant=variant, arguments=", ".join(arguments), partials=max(partials * _MAX_PARTS, 1), threads=_MAX_THREADS
    )
    return [c_python.INTERFACE, _TYPES, run, c_python.exported(symbol)]


def pack(kernel: Kernel, geometry: Geometry) -> bytes:
    """Chooses how threads share a launch, and packs that and the geometry as a `kc_launch`.

    Its words are each array's offset and its step along the shared loop, then sizes and strides.
    """
    sizes = list(geometry.sizes)
    costly = sum([value.op in COSTLY for value in kernel.values])
    each = len(kernel.values) + _ARRAY_WORK * len(kernel.arrays) + _COSTLY_WORK * costly
    # A reduction over nothing still has its results to store.
    work = max(math.prod(sizes), geometry.rows) * each
    wide = HAS_AVX512 and geometry.dense and sizes[kernel.fast_loop] >= _WIDE_FROM
    shared, threads, length, chunk, parts = None, 1, 1, 1, 0
    if (shares := work // WORK_PER_THREAD) > 1:
        threads, is_split = min(shares, _thread_limit(), _MAX_THREADS), bool(partial_results(kernel))
        if is_split:
            loops: range | tuple[int, ...] = range(kernel.rank)
            pieces = min(shares * _CHUNKS_PER_THREAD, _MAX_PARTS)
        else:
            scattered = kernel.scattered
            loops = range(kernel.rank - kernel.reduced) if scattered is None else kernel.arrays[scattered].loops
            pieces = threads * (1 if kernel.by_columns or threads == 1 else _CHUNKS_PER_THREAD)
        if loops:
            shared = max(loops, key=lambda loop: min(sizes[loop], pieces))
            unit = _SHORTEST_RUN if shared == kernel.fast_loop else 1
            length, sizes[shared] = sizes[shared], -1
            chunk = max(-(-length // (pieces * unit)), 1) * unit
        chunks = -(-length // chunk)
        threads, parts = min(threads, chunks), chunks if is_split else 0
    words = [geometry.dense, wide, work < _BRIEF_WORK, threads, length, chunk, parts]
    for offset, itemsize, strides in zip(geometry.offsets, geometry.itemsizes, geometry.strides):
        words += offset, 0 if shared is None else strides.get(shared, 0) * itemsize
    words += sizes + geometry.flat_strides
    return struct.pack(f"{len(words)}q", *words)


def _thread_limit() -> int:
    """Returns the most threads to use: OMP_NUM_THREADS, or else the number of usable cores.

    Launchers such as torchrun set that variable so that their processes do not crowd each other.
    """
    text = tidy(os.environ.get("OMP_NUM_THREADS", "")).partition(",")[0].strip()
    limit = int(text) if text.isascii() and text.isdigit() and len(text) < 9 else 0
    return limit or usable_cores()
