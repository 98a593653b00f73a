"""CUDA: a block takes several rows, each shared by `lanes` threads. The launch picks how many.

A row can also be split into parts, one for each blockIdx.y. If it is reduced, each part leaves its result in
`partials`, and a second launch, told how many `parts` there were, gathers those in place of the row.

A thread takes W neighbours along the last loop at a time: xN and yN hold those that it loads and stores.
"""

from functools import lru_cache

from kernelcache.jitting.codegen.render import Accumulator, Pass, block, loop_nest, subscripted
from kernelcache.jitting.codegen.scalars import STORED_TYPES
from kernelcache.jitting.planning.kernel import Kernel
from kernelcache.jitting.tracing.dtypes import TYPES
from kernelcache.jitting.tracing.ops import REDUCTIONS

THREADS = 256
_PACK_BYTES = 16
# Past these, W copies of the body would take many registers and a long compile, and memory is not what limits it.
_MAX_PACKED_VALUES = 512
_MAX_PACKED_ARRAYS = 16

_PRELUDE = """#define KC_INLINE static __device__ __forceinline__
#define KC_INFINITY __int_as_float(0x7f800000)
template <typename T, int W> struct alignas(sizeof(T) * W) kc_pack { T at[W]; };"""

# In PTX, since cuda_fp16.h is not on NVRTC's include path.
_HALF_FUNCTIONS = """KC_INLINE float kc_from_half(unsigned short in) {
  float out; asm("cvt.f32.f16 %0, %1;" : "=f"(out) : "h"(in)); return out;
}
KC_INLINE unsigned short kc_to_half(float in) {
  unsigned short out; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(out) : "f"(in)); return out;
}
KC_INLINE unsigned short kc_double_to_half(double in) {
  unsigned short out; asm("cvt.rn.f16.f64 %0, %1;" : "=h"(out) : "d"(in)); return out;
}"""

# Every thread of the block calls it with the same distance. Within a warp it needs no memory.
_EXCHANGE = f"""
template <typename T> KC_INLINE T kc_exchange(T value, int distance) {{
  if (distance < 32) return (T)__shfl_xor_sync(0xffffffffu, value, distance);
  __shared__ T values[{THREADS}];
  __syncthreads();
  values[threadIdx.x] = value;
  __syncthreads();
  return values[threadIdx.x ^ distance];
}}"""


@lru_cache(16)
def pack_width(kernel: Kernel) -> int:
    """Returns W for the dense variant: as many of the widest elements as one load can fetch, or 1 if unpacked."""
    along = [TYPES[array.dtype].itemsize for array in kernel.arrays if kernel.rank - 1 in array.loops]
    if kernel.by_columns or not 0 < len(along) <= _MAX_PACKED_ARRAYS:
        return 1
    width = _PACK_BYTES // max(along)
    return width if width * len(kernel.values) <= _MAX_PACKED_VALUES else 1


@lru_cache(16)
def partial_results(kernel: Kernel) -> int:
    """Returns how many partial results each part of a split row leaves, or 0 if its reduction cannot be split.

    It cannot be if it must run in order, or if a later pass needs its result.
    """
    if not kernel.reduced or kernel.in_order:
        return 0
    passes = kernel.passes()
    if max(passes) > 1 or any(passes[value] and kernel.spans_row(array) for array, value in kernel.stores):
        return 0
    return sum([value.op in REDUCTIONS for value in kernel.values])


def _indices(loops: range, position: str) -> list[str]:
    """Returns the lines that unravel a flat position into the indices of these loops."""
    if not loops:
        return []
    inner = [f"const long long i{loop} = rest % n{loop}; rest /= n{loop};" for loop in loops[:0:-1]]
    return [f"long long rest = {position};", *inner, f"const long long i{loops[0]} = rest;"]


class _Cuda:
    """The `Dialect` for NVIDIA GPUs."""

    prelude = _PRELUDE + _EXCHANGE
    half_functions = _HALF_FUNCTIONS
    body_heading = "template <int W> KC_INLINE void"
    # Without the 1, ptxas spills a few registers to fit another block.
    entry_point = f'extern "C" __global__ void __launch_bounds__({THREADS}, 1)'
    lane = ""
    spills_values = False

    def math(self, name: str) -> tuple[str, dict[str, str]]:
        """Picks CUDA's own function of that name, which needs no definition."""
        return name, {}

    def body_name(self, kernel: Kernel, *, dense: bool) -> str:
        """Returns the body's template instance for the variant's pack width."""
        return f"kc_body<{pack_width(kernel) if dense else 1}>"

    def caller(self, kernel: Kernel, symbol: str) -> list[str]:
        """Returns no lines: the variants are launched directly."""
        return []

    def element(self, kernel: Kernel, array: int, *, written: bool) -> str:
        """Returns an element of the thread's pack, or of the array itself if it does not vary along the last loop."""
        if kernel.rank - 1 in kernel.arrays[array].loops:
            return f"{'y' if written else 'x'}{array}.at[k]"
        return subscripted(kernel, array)

    def extra_parameters(self, kernel: Kernel) -> list[str]:
        """Names the parameters that share rows among threads, and those that split a reduction if it can be split."""
        names = ["rows", "lane_bits"]
        if partial_results(kernel):
            names += ["width_bits", "spread", "parts", "partials"]
        return names

    def rows_share_a_scope(self, kernel: Kernel) -> bool:
        """Returns False: a thread takes one row at a time."""
        return False

    def rows(self, kernel: Kernel, body: list[str]) -> list[str]:
        """Wraps `body` in a grid-stride loop over the rows."""
        # Neighbouring threads must read neighbouring memory: along a row, or else across rows.
        if kernel.by_columns:
            place = "slot = threadIdx.x & (slots - 1), lane = threadIdx.x / slots"
        else:
            place = "slot = threadIdx.x >> lane_bits, lane = threadIdx.x & (lanes - 1)"
        indices = _indices(range(kernel.row_rank), "active ? first + slot : rows - 1")
        return [
            f"const int lanes = 1 << lane_bits, slots = {THREADS} >> lane_bits;",
            f"const int {place};",
            # Threads past the last row stay in the loop, as the others wait for them at each barrier.
            *block(
                "for (long long first = (long long)blockIdx.x * slots; first < rows; "
                "first += (long long)gridDim.x * slots)",
                ["const bool active = first + slot < rows;", *indices, *body],
            ),
        ]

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

        def packs(arrays: list[int]) -> list[tuple[int, str]]:
            along = [at for at in arrays if last in kernel.arrays[at].loops]
            return [(at, f"kc_pack<{STORED_TYPES[kernel.arrays[at].dtype]}, W>") for at in along]

        lines = [
            *[f"const {pack} x{at} = *(const {pack}*)&{subscripted(kernel, at)};" for at, pack in packs(body.reads)],
            *[f"{pack} y{at};" for at, pack in packs(body.writes)],
            "#pragma unroll",
            *block("for (int k = 0; k < W; k++)", body.lines),
            *[f"*({pack}*)&{subscripted(kernel, at)} = y{at};" for at, pack in packs(body.writes)],
        ]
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
        return block("if (active && !parts)" if splits else "if (active)", lines)

    def declare(self, kernel: Kernel, accumulator: Accumulator) -> list[str]:
        """Declares an accumulator as variables of each thread."""
        return [f"{accumulator.c_type} {name} = {first};" for name, first in accumulator.variables()]

    def finish(self, kernel: Kernel, accumulator: Accumulator) -> tuple[list[str], str]:
        """Combines the lanes by a butterfly exchange.

        For a split row, it also stores or gathers the partial results.
        """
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
        lines += joining
        if count := partial_results(kernel):

            def partial(part: str) -> str:
                slot = f"({part} * rows + first + slot) * {count} + {accumulator.position}"
                return f"*({accumulator.c_type}*)((long long*)partials + {slot})"

            gathering = accumulator.gather("", partial("part"))
            lines[:0] = block("if (active) for (int part = lane; part < parts; part += lanes)", gathering)
            lines.append(f"if (gridDim.y > 1 && active && lane == 0) {partial('blockIdx.y')} = {name};")
        return lines, name

    def once_per_row(self, kernel: Kernel, body: list[str]) -> list[str]:
        """Runs `body` on each row's first lane, after a barrier. A launch that leaves partial results skips it."""
        # The other lanes may still have to read what this overwrites.
        return ["__syncthreads();", *block("if (active && lane == 0 && gridDim.y == 1)", body)]


CUDA = _Cuda()
