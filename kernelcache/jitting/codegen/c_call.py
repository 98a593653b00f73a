"""Both sides of a call into a C kernel: the integers that Python packs once, and the C that unpacks them.

A call passes those and a tuple of NumPy arrays and scalars. The C reads each one's address or value straight from
the object, as NumPy's own macros do, which takes a hundredth of the time that ctypes would.

Threads are started for one call and joined before it returns, so there is no pool for a fork to break. They share
out a loop that is neither reduced nor scattered along, so no result depends on how many there are.
"""

import ctypes
import math
import os
import struct
from functools import cache

import numpy as np

from kernelcache.errors import DeviceError
from kernelcache.jitting.codegen import scalars
from kernelcache.jitting.codegen.dialect import DENSE, block
from kernelcache.jitting.planning.geometry import Geometry
from kernelcache.jitting.planning.kernel import Kernel
from kernelcache.jitting.tracing.ops import COSTLY
from kernelcache.support.threads import usable_cores
from kernelcache.support.units import tidy

CALL = "_call"
# Where an array's address or a scalar's value lies in its object, and where a tuple's items do.
PAYLOAD, _ITEMS = object.__basicsize__, tuple.__basicsize__
_MAX_THREADS = 64
# In additions for each element. The sum is some 100 µs of work, which is twice what starting a thread costs.
WORK_PER_THREAD = 8_000_000
_ARRAY_WORK, _COSTLY_WORK = 4, 20
# Several each, so that a thread on a busy core holds nothing up.
_CHUNKS_PER_THREAD = 8
# In elements. A shorter run along memory would share cache lines with another thread's.
_SHORTEST_RUN = 64

_TYPES = """typedef struct { long long payload, items, dense, threads, length, chunk, words[]; } kc_launch;
typedef struct { const kc_launch* launch; char** objects; long long next; } kc_job;
int pthread_create(void**, const void*, void* (*)(void*), void*);
int pthread_join(void*, void**);
#define KC_PAYLOAD(type, at) (*(type*)(job->objects[at] + launch->payload))
#define KC_ARRAY(at) ((void*)(KC_PAYLOAD(char*, at) + words[2 * at] + from * words[2 * at + 1]))
#define KC_SIZE(at) (words[at] < 0 ? count : words[at])
static void* kc_work(void* given) {
  kc_job* job = given;
  const kc_launch* launch = job->launch;
  const long long* words = launch->words;
  for (long long from; (from = __atomic_fetch_add(&job->next, launch->chunk, __ATOMIC_RELAXED)) < launch->length;) {
    const long long count = launch->length - from < launch->chunk ? launch->length - from : launch->chunk;"""
_CALL_BODY = [
    "kc_job job = { launch, (char**)(tuple + launch->items), 0 };",
    f"void* threads[{_MAX_THREADS}];",
    "int started = 0;",
    "while (started + 1 < launch->threads && !pthread_create(&threads[started], 0, kc_work, &job)) started++;",
    "kc_work(&job);",
    "while (started) pthread_join(threads[--started], 0);",
]


def caller(kernel: Kernel, symbol: str) -> list[str]:
    """Returns the C of the exported function, which unpacks a call's arguments and runs the kernel on its threads."""
    arrays = len(kernel.arrays)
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
    return [
        _TYPES,
        f"    (launch->dense ? {symbol}{DENSE} : {symbol})({', '.join(arguments)});\n  }}\n  return 0;\n}}",
        *block(f"void {symbol}{CALL}(const kc_launch* launch, char* tuple)", _CALL_BODY),
    ]


def pack(kernel: Kernel, geometry: Geometry) -> bytes:
    """Chooses how threads share a launch, and packs that and the geometry as a `kc_launch`.

    Its words are each array's offset and its step along the shared loop, then sizes and strides.
    """
    check_object_layout()
    sizes = list(geometry.sizes)
    costly = sum([value.op in COSTLY for value in kernel.values])
    work = math.prod(sizes) * (len(kernel.values) + _ARRAY_WORK * len(kernel.arrays) + _COSTLY_WORK * costly)
    scattered = kernel.scattered
    free = range(kernel.rank - kernel.reduced) if scattered is None else kernel.arrays[scattered].loops
    threads = min(work // WORK_PER_THREAD, _thread_limit(), _MAX_THREADS) if free and work > WORK_PER_THREAD else 1
    shared, length, chunk = None, 1, 1
    if threads > 1:
        pieces = threads * (1 if kernel.by_columns else _CHUNKS_PER_THREAD)
        shared = max(free, key=lambda loop: min(sizes[loop], pieces))
        unit = _SHORTEST_RUN if shared == kernel.fast_loop else 1
        length, sizes[shared] = sizes[shared], -1
        chunk = -(-length // (pieces * unit)) * unit
        threads = min(threads, -(-length // chunk))
    words = [PAYLOAD, _ITEMS, geometry.dense, threads, length, chunk]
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


@cache
def check_object_layout() -> None:
    """Raises DeviceError unless tuples, arrays and scalars are laid out in memory as the generated C assumes."""
    array, scalar = np.empty(1), np.int16(12345)
    objects = (array, scalar)
    found = [
        ctypes.c_size_t.from_address(id(objects) + _ITEMS).value,
        ctypes.c_size_t.from_address(id(array) + PAYLOAD).value,
        ctypes.c_int16.from_address(id(scalar) + PAYLOAD).value,
    ]
    if found != [id(array), array.__array_interface__["data"][0], scalar]:
        raise DeviceError(f"the CPU back end does not know the objects of this Python and NumPy {np.__version__}")
