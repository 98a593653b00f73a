"""The C of float32 `power`, written once for a float and for a vector of them, so that all give the same bits.

It looks its logarithm and its exponential up in tables of eight, each of which fits in a register. That takes far
fewer instructions than the polynomials of `c_math_source`, but no compiler would vectorize it from scalar code.
"""

from string import Template
from typing import NamedTuple

# For j from 0 to 7.
_TABLES = {
    # log2(1 + j/8) - j/8 in two parts. The first is so short that its sum with any exponent is exact.
    "log_high": "0, 0x1.7p-5f, 0x1.26ap-4f, 0x1.59dp-4f, 0x1.5cp-4f, 0x1.35p-4f, 0x1.d5ep-5f, 0x1.054p-5f",
    "log_low": "0, 0x1.a39fbep-19f, -0x1.ed0cbap-20f, 0x1.3e032ep-18f, "
    "0x1.a39fbep-20f, 0x1.1c8f12p-22f, -0x1.80abfcp-19f, -0x1.25b3eep-22f",
    # 2^(j/8) with j << 20 taken from its bits, and the relative error of its rounding.
    "exp_high": "1, 0x1.f72b84p-1f, 0x1.f06fep-1f, 0x1.ebfdaep-1f, "
    "0x1.ea09e6p-1f, 0x1.eace54p-1f, 0x1.ee89fap-1f, 0x1.f5818ep-1f",
    "exp_low": "0, -0x1.9c0c2p-27f, 0x1.125002p-25f, -0x1.0a355p-25f, "
    "0x1.26055cp-26f, 0x1.67a1cap-28f, -0x1.f9c304p-27f, -0x1.a5217cp-28f",
}

_RAISED = Template("""$declarations
#define KC_FMA(a, b, c) $fma
/* x^y. The top bit of *outside is set unless x is positive, and both it and the result are normal numbers. */
KC_INLINE $attribute$reals kc_raisedf_$lanes($reals x, $reals y, $words* outside) {
  /* x is 2^n m, and c is m rounded to eighths. The last bits of `eighths` spell 8 (n + c - 1), plus a bias. */
  const $words given = $bits(x), eighths = ((given + 0x80000) >> 20) | 0x49800000;
  const $reals m = $real((given & 0x7fffff) | 0x3f800000), c = $real(($bits(m) + 0x80000) & 0xfff00000);
  const $reals whole = ($real(eighths) - (0x1p20f + 127)) + $log_high;
  /* log2(m / c) is 2 atanh(s) / ln 2. It is taken to 10 more bits than a float has, since y magnifies its error. */
  const $reals f = m - c, inverse = 1 / (m + c), s = f * inverse, z = s * s;
  const $reals s_low = KC_FMA(-s, f, KC_FMA(-s, c + c, f)) * inverse, high = KC_FMA(s, 2.88539f, whole);
  const $reals tail = KC_FMA(s, KC_FMA(z, KC_FMA(z, 0.5776169f, 0.9617965f), 3.852925e-08f), $log_low);
  const $reals low = KC_FMA(s_low, KC_FMA(z, 2.88539f, 2.88539f), tail + KC_FMA(s, 2.88539f, whole - high));
  /* y log2(x) is k + r, and the last bits of `rounded` spell 8 k. */
  const $reals rounded = KC_FMA(y, high + low, 0x1.8p20f), k = rounded - 0x1.8p20f;
  const $reals r = KC_FMA(y, low, KC_FMA(y, high, -k));
  const $reals rest = KC_FMA(r, KC_FMA(r, KC_FMA(r, 0.00961865f, 0.055508036f), 0.2402265f), 0.6931472f);
  const $words steps = $bits(rounded);
  const $reals scale = $real($bits($exp_high) + (steps << 20));
  *outside = (given - 0x800000) | (0x7f7fffff - given) | (0x42fc0000 - ($bits(k) & 0x7fffffff));
  return KC_FMA(scale, KC_FMA(r, rest, $exp_low), scale);
}
#undef KC_FMA""")

# A function of its own, so that the usual call keeps no vector on the stack.
_MENDED = Template("""static __attribute__((noinline))
$attribute$reals kc_mendedf_$lanes($reals result, $reals all_x, $reals all_y, $words outside) {
  _Pragma("GCC unroll 1") for (int lane = 0; lane < $lanes; lane++) {
    const float x = all_x[lane], y = all_y[lane];
    if (outside[lane] >> 31) result[lane] = $from_library;
  }
  return result;
}""")


class _Instructions(NamedTuple):
    """GCC's builtins for one width of vector."""

    fma: str
    # Gathers the top bit of each lane.
    top_bits: str


_VECTORS = {
    8: _Instructions("__builtin_ia32_vfmaddps256({})", "__builtin_ia32_movmskps256((kc_floats_8){})"),
    # In all lanes, and with the current rounding mode.
    16: _Instructions("__builtin_ia32_vfmaddps512_mask({}, -1, 4)", "__builtin_ia32_cvtd2mask512((kc_ints_16){})"),
}


def for_one(from_library: str) -> tuple[str, list[str]]:
    """Returns a definition, and the statements that use it to return the power of the floats `x` and `y`."""
    definition = _RAISED.substitute(
        {name: f"kc_{name}[{_index_of(name)} & 7]" for name in _TABLES},
        declarations="\n".join(f"static const float kc_{name}[] = {{ {table} }};" for name, table in _TABLES.items()),
        attribute="", lanes=1, reals="float", words="unsigned int", bits="kc_bitsf", real="kc_realf",
        fma="__builtin_fmaf(a, b, c)",
    )  # fmt: skip
    result = "const float result = kc_raisedf_1(x, y, &outside);"
    return definition, ["unsigned int outside;", result, f"return outside >> 31 ? {from_library} : result;"]


def for_vector(lanes: int, attribute: str, from_library: str) -> tuple[str, list[str]]:
    """Returns a definition, and the statements that use it to return the power of the vectors `all_x` and `all_y`."""
    reals, words = f"kc_floats_{lanes}", f"kc_words_{lanes}"
    types = {reals: "float", words: "unsigned int", f"kc_ints_{lanes}": "int"}
    size = f"__attribute__((vector_size({4 * lanes})))"
    # Taking away a vector of zeros spreads a number over the lanes, and changes no vector.
    operands = ", ".join(f"({letter}) - ({reals}){{ 0 }}" for letter in "abc")
    look_ups = {
        name: f"__builtin_shuffle(({reals}){{ {', '.join([table] * (lanes // 8))} }}, {_index_of(name)})"
        for name, table in _TABLES.items()
    }
    definition = _RAISED.substitute(
        look_ups,
        declarations="\n".join(f"typedef {each} {name} {size};" for name, each in types.items()),
        attribute=attribute, lanes=lanes, reals=reals, words=words, bits=f"({words})", real=f"({reals})",
        fma=_VECTORS[lanes].fma.format(operands),
    )  # fmt: skip
    mended = _MENDED.substitute(attribute=attribute, lanes=lanes, reals=reals, words=words, from_library=from_library)
    return f"{definition}\n{mended}", [
        f"{words} outside;",
        f"const {reals} result = kc_raisedf_{lanes}(all_x, all_y, &outside);",
        f"if (__builtin_expect(!{_VECTORS[lanes].top_bits.format('outside')}, 1)) return result;",
        f"return kc_mendedf_{lanes}(result, all_x, all_y, outside);",
    ]


def _index_of(table: str) -> str:
    return "eighths" if table.startswith("log") else "steps"
