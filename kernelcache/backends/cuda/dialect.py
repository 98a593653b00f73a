"""CUDA: a block takes several rows, each shared by `lanes` threads. The launch picks how many."""

from kernelcache.backends.render import Accumulator, block, loop_nest
from kernelcache.graph.kernel import Kernel

THREADS = 256

_PRELUDE = """#define KC_INLINE static __device__ __forceinline__
#define KC_INFINITY __int_as_float(0x7f800000)"""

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


class _Cuda:
    prelude = _PRELUDE + _EXCHANGE
    half_functions = _HALF_FUNCTIONS
    math_prefix = ""
    entry_point = f'extern "C" __global__ void __launch_bounds__({THREADS})'
    lane = ""

    def extra_parameters(self, kernel: Kernel) -> list[str]:
        return ["rows", "lane_bits"]

    def rows_share_a_scope(self, kernel: Kernel) -> bool:
        return False

    def rows(self, kernel: Kernel, body: list[str]) -> list[str]:
        # Neighbouring threads must read neighbouring memory: along a row, or else across rows.
        if kernel.by_columns:
            place = "slot = threadIdx.x & (slots - 1), lane = threadIdx.x / slots"
        else:
            place = "slot = threadIdx.x >> lane_bits, lane = threadIdx.x & (lanes - 1)"
        indices = [
            f"const long long i{loop} = rest % n{loop}; rest /= n{loop};" for loop in range(kernel.row_rank - 1, 0, -1)
        ]
        if kernel.row_rank:
            indices = ["long long rest = active ? first + slot : rows - 1;", *indices, "const long long i0 = rest;"]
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

    def each_element(self, kernel: Kernel, body: list[str], *, gathers: bool) -> list[str]:
        last = kernel.rank - 1
        # A row with no reduction can be spread over many blocks.
        start, step = (
            ("lane", "lanes")
            if kernel.reduced
            else ("(long long)blockIdx.y * lanes + lane", "(long long)gridDim.y * lanes")
        )
        along = block(f"for (long long i{last} = {start}; i{last} < n{last}; i{last} += {step})", body)
        return block("if (active)", loop_nest(range(kernel.row_rank, last), along))

    def declare(self, kernel: Kernel, accumulator: Accumulator) -> list[str]:
        return [f"{accumulator.c_type} {name} = {first};" for name, first in accumulator.variables()]

    def finish(self, kernel: Kernel, accumulator: Accumulator) -> tuple[list[str], str]:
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
        return [f"{name} = {accumulator.total('')};"] * accumulator.compensated + joining, name

    def once_per_row(self, kernel: Kernel, body: list[str]) -> list[str]:
        # The other lanes may still have to read what this overwrites.
        return ["__syncthreads();", *block("if (active && lane == 0)", body)]


CUDA = _Cuda()
