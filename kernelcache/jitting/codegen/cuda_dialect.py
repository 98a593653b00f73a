"""CUDA: a block takes several rows, each shared by `lanes` threads. The launch picks how many.

A row can also be split into parts, one for each blockIdx.y. If it is reduced, that takes a launch for each pass,
numbered by `stage`. Each part leaves its result in `partials`, and later stages gather those in place of the row.
Stage 0 does everything at once.

A thread takes W neighbours along the last loop at a time: xN and yN hold those that it loads and stores.

A kernel that goes over its rows more than once has a second body, for rows that are short enough. There each thread
keeps what it has loaded or computed for its HELD elements in registers.
"""

from functools import lru_cache

from kernelcache.jitting.codegen import cuda_check, cuda_library
from kernelcache.jitting.codegen.dialect import Accumulator, Dialect, Pass, block, loop_nest, subscripted
from kernelcache.jitting.codegen.passes import carried_words, schedule_of
from kernelcache.jitting.codegen.scalars import STORED_TYPES
from kernelcache.jitting.planning.kernel import Kernel
from kernelcache.jitting.tracing.dtypes import TYPES

THREADS = cuda_library.THREADS
# Appended to a kernel's symbol for the variants that hold a row in registers.
HELD = "_held"
_PACK_BYTES = 16
# Past these, W copies of the body would take many registers and a long compile, and memory is not what limits it.
_MAX_PACKED_VALUES = 512
_MAX_PACKED_ARRAYS = 16
# What a thread may hold of a row: in registers, in elements if it loads packs and if not, and in copies of values.
_HELD_WORDS = 64
_HELD_PACKED, _HELD_SINGLY = 32, 16
_HELD_VALUES = 2048


@lru_cache(16)
def pack_width(kernel: Kernel) -> int:
    """Returns W for the dense variant: as many of the widest elements as one load can fetch, or 1 if unpacked."""
    along = [TYPES[array.dtype].itemsize for array in kernel.arrays if kernel.rank - 1 in array.loops]
    if kernel.by_columns or kernel.scattered is not None or not 0 < len(along) <= _MAX_PACKED_ARRAYS:
        return 1
    width = _PACK_BYTES // max(along)
    return width if width * len(kernel.values) <= _MAX_PACKED_VALUES else 1


@lru_cache(16)
def partial_results(kernel: Kernel) -> int:
    """Returns how many partial results each part of a split row leaves: 0 if the row must be reduced in order."""
    if not kernel.reduced or kernel.in_order:
        return 0
    return sum([len(each.reductions) for each in schedule_of(kernel).passes])


@lru_cache(16)
def held_elements(kernel: Kernel, *, dense: bool) -> int:
    """Returns how many elements of a row each thread of a variant can hold, or 0 if the kernel holds none."""
    if not kernel.reduced or kernel.by_columns or kernel.in_order or not (words := carried_words(kernel)):
        return 0
    most = min(_HELD_WORDS // words, _HELD_VALUES // len(kernel.values))
    if most < pack_width(kernel):
        return 0
    return min(1 << most.bit_length() - 1, _HELD_PACKED if dense and pack_width(kernel) > 1 else _HELD_SINGLY)


def _packs(kernel: Kernel, arrays: list[int]) -> list[tuple[int, str]]:
    """Returns those of these arrays that vary along the last loop, each with the type of its pack."""
    along = [at for at in arrays if kernel.rank - 1 in kernel.arrays[at].loops]
    return [(at, f"kc_pack<{STORED_TYPES[kernel.arrays[at].dtype]}, W>") for at in along]


def _load(kernel: Kernel, array: int, pack: str) -> str:
    return f"*(const {pack}*)&{subscripted(kernel, array)}"


def _each_of_pack(kernel: Kernel, body: Pass) -> list[str]:
    """Returns the lines that run a pass on the packs that have been loaded, and store the resulting ones."""
    written = _packs(kernel, body.writes)
    return [
        *[f"{pack} y{at};" for at, pack in written],
        "#pragma unroll",
        *block("for (int k = 0; k < W; k++)", body.lines),
        *[f"*({pack}*)&{subscripted(kernel, at)} = y{at};" for at, pack in written],
    ]


def _indices(loops: range, position: str) -> list[str]:
    """Returns the lines that unravel a flat position into the indices of these loops."""
    if not loops:
        return []
    inner = [f"const long long i{loop} = rest % n{loop}; rest /= n{loop};" for loop in loops[:0:-1]]
    return [f"long long rest = {position};", *inner, f"const long long i{loops[0]} = rest;"]


class _Cuda:
    """The `Dialect` for NVIDIA GPUs."""

    prelude = cuda_library.PRELUDE
    half_functions = cuda_library.HALF_FUNCTIONS
    pair_functions = cuda_library.PAIR_FUNCTIONS
    body_heading = "template <int W> KC_INLINE void"
    # Without the 1, ptxas spills a few registers to fit another block.
    entry_point = f'extern "C" __global__ void __launch_bounds__({THREADS}, 1)'
    suffix = ""
    lane = ""
    spills_values = False
    held_at = ""

    def variants(self, kernel: Kernel) -> list[Dialect]:
        """Returns this dialect, and the one that holds rows in registers if the kernel would gain by it."""
        return [self, _HeldCuda()] if held_elements(kernel, dense=True) else [self]

    def math(self, name: str) -> tuple[str, dict[str, str]]:
        """Picks CUDA's own function of that name, which needs no definition."""
        return name, {}

    def body_name(self, kernel: Kernel, *, dense: bool) -> str:
        """Returns the body's template instance for the variant's pack width."""
        return f"kc_body<{pack_width(kernel) if dense else 1}>"

    def caller(self, kernel: Kernel, symbol: str) -> list[str]:
        """Returns the check of indices, if the kernel takes any from an array. The variants are launched directly."""
        return [cuda_check.check_function(self.entry_point, symbol)] if kernel.indexes_by_array else []

    def element(self, kernel: Kernel, array: int, *, written: bool) -> str:
        """Returns an element of the thread's pack, or of the array itself if it does not vary along the last loop."""
        if kernel.rank - 1 in kernel.arrays[array].loops:
            return f"{'y' if written else 'x'}{array}.at[k]"
        return subscripted(kernel, array)

    def indexed_element(self, kernel: Kernel, array: int, offsets: list[str]) -> str:
        """Returns an element of the array itself. There is no pack, as each element may have other indices."""
        last = kernel.rank - 1
        within_pack = [f"k * s{array}_{last}"] if last in kernel.arrays[array].loops else []
        return subscripted(kernel, array, within_pack + offsets)

    def position(self, kernel: Kernel, loop: int) -> str:
        """Returns the loop's index, plus the element's place in its pack."""
        return f"i{loop} + k" if loop == kernel.rank - 1 else f"i{loop}"

    def update(self, element: str, term: str, function: str, kind: tuple[str, str, str]) -> tuple[str, dict[str, str]]:
        """Returns an atomic update."""
        return cuda_library.atomic_update(element, term, function, *kind)

    def extra_parameters(self, kernel: Kernel) -> list[str]:
        """Names the parameters that share rows among threads, and those that split a reduction if it can be split."""
        names = ["rows", "lane_bits"]
        if partial_results(kernel):
            names += ["width_bits", "spread", "parts", "stage", "partials"]
        return names

    def rows_share_a_scope(self, kernel: Kernel) -> bool:
        """Returns False: a thread takes one row at a time."""
        return False

    def rows(self, kernel: Kernel, body: list[str]) -> list[str]:
        """Runs `body` for each of the thread's rows."""
        # Neighbouring threads must read neighbouring memory: along a row, or else across rows.
        if kernel.by_columns:
            place = "slot = threadIdx.x & (slots - 1), lane = threadIdx.x / slots"
        else:
            place = "slot = threadIdx.x >> lane_bits, lane = threadIdx.x & (lanes - 1)"
        indices = _indices(range(kernel.row_rank), "active ? first + slot : rows - 1")
        return [
            f"const int lanes = 1 << lane_bits, slots = {THREADS} >> lane_bits;",
            f"const int {place};",
            # Threads past the last row go on, as the others wait for them at each barrier.
            *self._each_first_row(["const bool active = first + slot < rows;", *indices, *body]),
        ]

    def _each_first_row(self, body: list[str]) -> list[str]:
        start, step = "(long long)blockIdx.x * slots", "(long long)gridDim.x * slots"
        return block(f"for (long long first = {start}; first < rows; first += {step})", body)

    def each_element(self, kernel: Kernel, body: Pass, *, gathers: bool) -> list[str]:
        """Wraps a pass in loops over this thread's share of the row, loading and storing W elements at a time."""
        first, last, splits = kernel.row_rank, kernel.rank - 1, partial_results(kernel)
        if splits:
            # `spread` parts, of 2^width_bits lanes each, lie along the last loop. The others share out the outer ones.
            start = "(((long long)(blockIdx.y % (int)spread) << width_bits) + (lane & ((1 << width_bits) - 1))) * W"
            step = "(spread << width_bits) * W"
        elif kernel.reduced:
            start, step = "lane * W", "lanes * W"
        else:
            start, step = "((long long)blockIdx.y * lanes + lane) * W", "(long long)gridDim.y * lanes * W"

        lines = [f"const {pack} x{at} = {_load(kernel, at, pack)};" for at, pack in _packs(kernel, body.reads)]
        lines += _each_of_pack(kernel, body)
        lines = block(f"for (long long i{last} = {start}; i{last} < n{last}; i{last} += {step})", lines)
        if body.writes and pack_width(kernel) > 1:
            # In an unrolled loop, NVRTC breaks some of the packed stores up again.
            lines.insert(0, "#pragma unroll (W > 1 ? 1 : 4)")
        if splits and first < last:
            start = "blockIdx.y / (int)spread * (lanes >> width_bits) + (lane >> width_bits)"
            end = " * ".join([f"n{loop}" for loop in range(first, last)])
            shared = f"outer = {start}; outer < {end}; outer += gridDim.y / (int)spread * (lanes >> width_bits)"
            lines = block(f"for (long long {shared})", [*_indices(range(first, last), "outer"), *lines])
        else:
            lines = loop_nest(range(first, last), lines)
        return block(f"if (active && (stage == 0 || stage == {body.level}))" if splits else "if (active)", lines)

    def declare(self, kernel: Kernel, accumulator: Accumulator) -> list[str]:
        """Declares an accumulator as variables of each thread."""
        return [f"{accumulator.c_type} {name} = {first};" for name, first in accumulator.variables()]

    def finish(self, kernel: Kernel, accumulator: Accumulator) -> tuple[list[str], str]:
        """Combines the lanes by a butterfly exchange.

        For a split row, it also stores or gathers the partial results.
        """
        lines, name = self._join_lanes(kernel, accumulator), accumulator.name
        if count := partial_results(kernel):

            def partial(part: str) -> str:
                slot = f"({part} * rows + first + slot) * {count} + {accumulator.position}"
                return f"*({accumulator.c_type}*)((long long*)partials + {slot})"

            each_part = f"if (active && stage > {accumulator.level}) for (int part = lane; part < parts; part += lanes)"
            lines[:0] = block(each_part, accumulator.gather("", partial("part")))
            lines.append(f"if (active && stage == {accumulator.level} && lane == 0) {partial('blockIdx.y')} = {name};")
        return lines, name

    def _join_lanes(self, kernel: Kernel, accumulator: Accumulator) -> list[str]:
        name, combine = accumulator.name, accumulator.combine
        nearest, limit = ("slots", THREADS) if kernel.by_columns else ("1", "lanes")
        joining = block(
            f"for (int distance = {nearest}; distance < {limit}; distance *= 2)",
            [
                f"const {accumulator.c_type} other = kc_exchange({name}, distance);",
                # Partners join in the same order, so that they agree even on the sign of a zero.
                f"{name} = threadIdx.x & distance ? {combine}(other, {name}) : {combine}({name}, other);",
            ],
        )
        lines = [f"{name} = {accumulator.total('')};"] if accumulator.compensated else []
        return lines + joining

    def once_per_row(self, kernel: Kernel, body: list[str]) -> list[str]:
        """Runs `body` on each row's first lane, after a barrier. A launch that leaves partial results skips it."""
        # The other lanes may still have to read what this overwrites.
        return ["__syncthreads();", *block("if (active && lane == 0 && gridDim.y == 1)", body)]


class _HeldCuda(_Cuda):
    """The dialect for rows of at most HELD elements for each lane. Its loops are unrolled, so hN can be registers."""

    body_heading = "template <int W, int HELD> KC_INLINE void"
    suffix = HELD
    held_at = "[j * W + k]"

    def body_name(self, kernel: Kernel, *, dense: bool) -> str:
        """Returns the body's template instance for the variant's pack width, and for what it can hold."""
        return f"kc_body{HELD}<{pack_width(kernel) if dense else 1}, {held_elements(kernel, dense=dense)}>"

    def each_element(self, kernel: Kernel, body: Pass, *, gathers: bool) -> list[str]:
        """Wraps a pass in a loop over this thread's packs of the row."""
        packs = _packs(kernel, body.reads)
        if body.level > 1 or not packs:
            loads = [f"const {pack} x{at} = {_load(kernel, at, pack)};" for at, pack in packs]
            return self._each_pack(kernel, loads + _each_of_pack(kernel, body))
        # The first pass waits for memory, so all of its loads are started before any is used.
        fetched = [f"const {pack} x{at} = fetched{at}[j];" for at, pack in packs]
        return [
            *[f"{pack} fetched{at}[HELD / W];" for at, pack in packs],
            *self._each_pack(kernel, [f"fetched{at}[j] = {_load(kernel, at, pack)};" for at, pack in packs]),
            *self._each_pack(kernel, fetched + _each_of_pack(kernel, body)),
        ]

    def finish(self, kernel: Kernel, accumulator: Accumulator) -> tuple[list[str], str]:
        """Combines the lanes. A row that is held is never split."""
        return self._join_lanes(kernel, accumulator), accumulator.name

    def _each_first_row(self, body: list[str]) -> list[str]:
        # The grid covers every row. Around a loop, the compiler would keep each pack's offsets in registers too.
        return ["const long long first = (long long)blockIdx.x * slots;", *body]

    def _each_pack(self, kernel: Kernel, body: list[str]) -> list[str]:
        # The row is short, so its positions fit 32 bits, in which they are far quicker to divide.
        first, loops = kernel.row_rank, range(kernel.rank - 1, kernel.row_rank, -1)
        length = " * ".join([f"n{loop}" for loop in range(first, kernel.rank)])
        # A pass that reads only what is held uses no index.
        index = "[[maybe_unused]] const unsigned i"
        indices = [f"{index}{loop} = rest % (unsigned)n{loop}; rest /= (unsigned)n{loop};" for loop in loops]
        inside = block(f"if (active && rest < (unsigned)({length}))", [*indices, f"{index}{first} = rest;", *body])
        each = ["unsigned rest = (j * lanes + lane) * W;", *inside]
        return ["#pragma unroll", *block("for (int j = 0; j < HELD / W; j++)", each)]


CUDA = _Cuda()
