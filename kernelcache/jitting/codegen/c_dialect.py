"""The C dialect. Lanes are small arrays, which the compiler can vectorize without reordering a sum."""

from kernelcache.jitting.codegen import c_call, c_math
from kernelcache.jitting.codegen.dialect import Accumulator, Dialect, Pass, block, loop_nest, subscripted
from kernelcache.jitting.planning.kernel import Kernel

# Enough independent sums to keep a vector unit busy.
_LANES = 32
# How many columns are summed side by side: a few kilobytes of each row of memory at a time.
_COLUMNS = 512

_PRELUDE = """#define KC_INLINE static inline __attribute__((always_inline))
#define KC_INFINITY __builtin_inff()
#if defined(__AVX2__) && defined(__ELF__) && __GNUC__ >= 8 && !defined(__clang__)
#define KC_GCC_VECTORS
#define KC_AVX512 __attribute__((target("avx512f,avx512dq,avx512bw,avx512vl")))
#define KC_HAS_WIDE 1
#else
#define KC_AVX512
#define KC_HAS_WIDE 0
#endif"""

# In integer arithmetic, since _Float16 needs a recent compiler.
_HALF_FUNCTIONS = """typedef union { float value; unsigned int bits; } kc_float;
KC_INLINE float kc_from_half(unsigned short half) {
  unsigned int magnitude = half & 0x7fffu;
  kc_float normal = { .bits = (magnitude << 13) + (magnitude >= 0x7c00u ? 0x70000000u : 0x38000000u) };
  kc_float tiny = { .value = (float)(int)magnitude * 0x1p-24f };
  kc_float result = { .bits = (magnitude < 0x400u ? tiny.bits : normal.bits) | (half & 0x8000u) << 16 };
  return result.value;
}
KC_INLINE unsigned short kc_to_half(float value) {
  kc_float given = { .value = value };
  unsigned int magnitude = given.bits & 0x7fffffffu;
  /* Beside 0.5, a float's last place is that of a subnormal half, so the addition does the rounding. */
  kc_float tiny = { .value = __builtin_fabsf(value) + 0.5f };
  unsigned int half = (magnitude - 0x38000000u + 0xfffu + (magnitude >> 13 & 1u)) >> 13;
  if (magnitude < 0x38800000u) half = tiny.bits - 0x3f000000u;
  if (magnitude >= 0x47800000u) half = magnitude > 0x7f800000u ? 0x7e00u : 0x7c00u;
  return half | (given.bits >> 16 & 0x8000u);
}
KC_INLINE unsigned short kc_double_to_half(double value) {
  /* Cutting toward zero and marking the cut in the last bit leaves the second rounding exact. */
  kc_float near = { .value = (float)value };
  if (__builtin_fabs(near.value) > __builtin_fabs(value)) near.bits -= 1;
  if (near.value != value) near.bits |= 1;
  return kc_to_half(near.value);
}"""


class _C:
    """The `Dialect` for CPUs."""

    prelude = _PRELUDE
    half_functions = _HALF_FUNCTIONS
    body_heading = "KC_INLINE void"
    entry_point = "static __attribute__((noinline)) void"
    suffix = ""
    lane = "[lane]"
    spills_values = True
    held_at = ""
    pair_functions = ""

    def variants(self, kernel: Kernel) -> list[Dialect]:
        """Returns this dialect, and the one for AVX-512 if the kernel would gain by it."""
        return [self, _WideC()] if _gains_by_avx512(kernel) else [self]

    def math(self, name: str) -> tuple[str, dict[str, str]]:
        """Picks the vectorizable function from `c_math` if there is one, or else the compiler's builtin."""
        return (f"kc_{name}", c_math.definitions(name)) if name in c_math.NAMES else (f"__builtin_{name}", {})

    def body_name(self, kernel: Kernel, *, dense: bool) -> str:
        """Returns the name of the one body that both variants inline."""
        return f"kc_body{self.suffix}"

    def caller(self, kernel: Kernel, symbol: str) -> list[str]:
        """Returns the exported function that Python calls."""
        return c_call.caller(kernel, symbol, has_wide=_gains_by_avx512(kernel))

    def element(self, kernel: Kernel, array: int, *, written: bool) -> str:
        """Returns the array subscripted by the loop indices."""
        return subscripted(kernel, array)

    def indexed_element(self, kernel: Kernel, array: int, offsets: list[str]) -> str:
        """Returns the array subscripted by the loop indices and the offsets."""
        return subscripted(kernel, array, offsets)

    def position(self, kernel: Kernel, loop: int) -> str:
        """Returns the loop's index, plus where this thread's share of the loop starts."""
        return f"start{loop} + i{loop}"

    def update(self, element: str, term: str, function: str, kind: tuple[str, str, str]) -> tuple[str, dict[str, str]]:
        """Returns a plain assignment, since no two threads share an element."""
        return f"{element} = {function}({element}, {term});", {}

    def extra_parameters(self, kernel: Kernel) -> list[str]:
        """Names the start of each loop whose index is used as a value, and what a split reduction needs.

        That is the part to reduce, or -1 to gather them all; how many there are; and where they leave their results.
        """
        names = [f"start{loop}" for loop in kernel.counted_loops]
        return [*names, "part", "parts", "partials"] if c_call.partial_results(kernel) else names

    def rows_share_a_scope(self, kernel: Kernel) -> bool:
        """Whether the kernel reduces by columns, and so takes a tile of rows at a time."""
        return kernel.by_columns

    def rows(self, kernel: Kernel, body: list[str]) -> list[str]:
        """Wraps `body` in loops over the rows, or over tiles of them in a reduction by columns."""
        if kernel.by_columns:
            return loop_nest(range(kernel.fast_loop), _in_tiles(kernel, _COLUMNS, body))
        return loop_nest(range(kernel.row_rank), body)

    def each_element(self, kernel: Kernel, body: Pass, *, gathers: bool) -> list[str]:
        """Wraps a pass in loops over the row. A reduction's pass also loops over the lanes."""
        if kernel.by_columns:
            return loop_nest(range(kernel.row_rank, kernel.rank), _each_lane(kernel, body.lines))
        if gathers:
            return loop_nest(
                range(kernel.row_rank, kernel.rank - 1),
                _in_tiles(kernel, 1 if kernel.in_order else _LANES, _each_lane(kernel, body.lines)),
            )
        return loop_nest(range(kernel.row_rank, kernel.rank), body.lines)

    def declare(self, kernel: Kernel, accumulator: Accumulator) -> list[str]:
        """Declares an accumulator as arrays with one element for each lane."""
        size, used = (_COLUMNS, "width") if kernel.by_columns else (_LANES, _LANES)
        return [
            f"{accumulator.c_type} {name}[{size}]; for (int lane = 0; lane < {used}; lane++) {name}[lane] = {first};"
            for name, first in accumulator.variables()
        ]

    def finish(self, kernel: Kernel, accumulator: Accumulator) -> tuple[list[str], str]:
        """Combines the lanes pairwise, except in a reduction by columns, where each lane is a result."""
        name, total = accumulator.name, accumulator.total(self.lane)
        if kernel.by_columns:
            return [], total
        lines, count = [], c_call.partial_results(kernel)

        def partial(part: str) -> str:
            return f"*({accumulator.c_type}*)((long long*)partials + {part} * {count} + {accumulator.position})"

        if count:
            each_part = "if (part < 0) for (int other = 0; other < parts; other++)"
            lines += block(each_part, accumulator.gather("[0]", partial("other")))
        if accumulator.compensated:
            lines.append(f"for (int lane = 0; lane < {_LANES}; lane++) {name}[lane] = {total};")
        halving = f"for (int half = {_LANES // 2}; half; half /= 2) for (int lane = 0; lane < half; lane++)"
        lines.append(f"{halving} {name}[lane] = {accumulator.combine}({name}[lane], {name}[lane + half]);")
        if count:
            lines.append(f"if (part >= 0) {partial('part')} = {name}[0];")
        return lines, f"{name}[0]"

    def once_per_row(self, kernel: Kernel, body: list[str]) -> list[str]:
        """Runs `body` once, or in a reduction by columns, once for each row of the tile. A part skips it."""
        if kernel.by_columns:
            return _each_lane(kernel, body)
        return block("if (part < 0)", body) if c_call.partial_results(kernel) else body


class _WideC(_C):
    """The same loops for AVX-512, which a launch takes where the CPU has it. They give the same bits.

    It is no target of its own, so that machines with and without it share their entries.
    """

    entry_point = "static __attribute__((noinline)) KC_AVX512 void"
    suffix = c_call.WIDE


def _gains_by_avx512(kernel: Kernel) -> bool:
    """Whether it has vectorized math. Memory limits the others, so the variant is not worth its compile time."""
    return not kernel.in_order and any(value.op in c_math.OPS_THAT_USE_IT for value in kernel.values)


def _in_tiles(kernel: Kernel, size: int, body: list[str]) -> list[str]:
    length = f"n{kernel.fast_loop}"
    width = f"const int width = {length} - tile < {size} ? {length} - tile : {size};"
    return block(f"for (long long tile = 0; tile < {length}; tile += {size})", [width, *body])


def _each_lane(kernel: Kernel, body: list[str]) -> list[str]:
    return block(
        "for (int lane = 0; lane < width; lane++)", [f"const long long i{kernel.fast_loop} = tile + lane;", *body]
    )


C = _C()
