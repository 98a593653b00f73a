"""exp, log, tanh and erf without a branch or a table, so that the compiler vectorizes the loops that call them.

docs/tracing.md gives their error bounds, and tools/math_errors.py measures them. The coefficients are minimax
fits, the lowest power first.
"""

from functools import cache
from typing import NamedTuple


class _Format(NamedTuple):
    """The constants for one floating-point type."""

    c_type: str
    bits_type: str
    fraction_bits: int
    bias: int
    # ln 2 in two parts, the first so short that its product with any exponent is exact.
    ln2: tuple[str, str]
    # Below the first exp is 0, and above the second it is infinite.
    exp_range: tuple[float, float]
    # Of (expm1(r) - r) / r^2 for |r| <= ln(2) / 2.
    expm1: tuple[float, ...]
    # Of (2 atanh(s) / s - 2) / s^2 in s^2, for |s| <= 0.172.
    atanh: tuple[float, ...]


# By the suffix of a function's name, and of a literal.
_FORMATS = {
    "f": _Format(
        "float", "unsigned int", 23, 127, ("0x1.62e4p-1", "1.4286068e-06"), (-104.0, 89.0),
        (0.49999997, 0.16666543, 0.0416672, 0.008366581, 0.0013882496),
        (0.66666776, 0.39977494, 0.29873094),
    ),
    "": _Format(
        "double", "unsigned long long", 52, 1023, ("0x1.62e42fefa2p-1", "7.371002565167799e-13"), (-746.0, 710.0),
        (0.5000000000000006, 0.16666666666666588, 0.041666666666576084, 0.008333333333389727, 0.0013888888931801009,
         0.0001984126971898968, 2.4801504973731685e-05, 2.7557407183102295e-06, 2.7626162909303635e-07,
         2.50540173699922e-08),
        (0.6666666666666735, 0.39999999999411046, 0.2857142874327186, 0.2222219847516648, 0.18183569777848052,
         0.15313902361724682, 0.1479751586813412),
    ),
}  # fmt: skip
# Of erf(x) / x - 1 in x^2 for |x| <= 1, and of log(erfc(x)) in x - 1 for x from 1 to 4, where erf rounds to 1.
_ERF_NEAR = (0.12837917, -0.37612626, 0.112836, -0.026854444, 0.0051895347, -0.00080208364, 7.8891026e-05)
_ERF_FAR = (-1.8496056, -2.6389627, -0.8431671, -0.041304123, 0.009567074, -0.0016028559, 0.00013316331)

# $ is a type's suffix. Adding ROUNDER to a small number rounds it to a whole one, which its last bits then spell.
_TEMPLATES = {
    "bits$": """typedef union { REAL value; BITS bits; } kc_both$;
KC_INLINE BITS kc_bits$(REAL value) { return (kc_both$){ .value = value }.bits; }
KC_INLINE REAL kc_real$(BITS bits) { return (kc_both$){ .bits = bits }.value; }
KC_INLINE REAL kc_power_of_two$(BITS exponent) { return kc_real$((exponent + BIAS) << FRACTION); }
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
#define kc_fma$ __builtin_fma$
#else
#define kc_fma$(a, b, c) ((a) * (b) + (c))
#endif""",
    "reduced$": """/* Finds n such that exp(x) is 2^n (1 + the result). */
KC_INLINE REAL kc_reduced$(REAL x, REAL* rounded) {
  *rounded = kc_fma$(x, 1.4426950408889634$, ROUNDER);
  const REAL n = *rounded - ROUNDER, r = kc_fma$(n, -LN2_LOW, kc_fma$(n, -LN2_HIGH, x));
  return kc_fma$(r * r, EXPM1, r);
}""",
    "exp$": """KC_INLINE REAL kc_exp$(REAL x) {
  REAL rounded;
  const REAL capped = x > EXP_HIGHEST ? EXP_HIGHEST : x, rest = kc_reduced$(capped, &rounded);
  /* Two factors reach the subnormals and the largest numbers with one rounding. */
  const BITS half = kc_bits$(kc_fma$(capped, 0.72$, ROUNDER));
  const REAL scaled = (1 + rest) * kc_power_of_two$(half) * kc_power_of_two$(kc_bits$(rounded) - half);
  return x < EXP_LOWEST ? 0 : scaled;
}""",
    "tanh$": """KC_INLINE REAL kc_tanh$(REAL x) {
  REAL rounded;
  const REAL twice = 2 * __builtin_fabs$(x), rest = kc_reduced$(twice, &rounded);
  const REAL scale = kc_power_of_two$(kc_bits$(rounded)), grown = kc_fma$(scale, rest, scale - 1);
  return __builtin_copysign$(twice > 40 ? 1 : grown / (grown + 2), x);
}""",
    "log$": """KC_INLINE REAL kc_log$(REAL x) {
  /* x is 2^n (1 + f), with 1 + f between the roots of a half and of two. */
  const BITS root = kc_bits$(0.7071067811865476$), one = (BITS)BIAS << FRACTION;
  const BITS moved = kc_bits$(x < SMALLEST ? x * 0x1p60$ : x) + (one - root);
  const REAL f = kc_real$((moved & (((BITS)1 << FRACTION) - 1)) + root) - 1;
  const REAL biased = kc_real$(kc_bits$(ROUNDER) + (moved >> FRACTION)) - (ROUNDER + BIAS);
  const REAL n = x < SMALLEST ? biased - 60 : biased;
  const REAL s = f / (2 + f), z = s * s;
  const REAL result = kc_fma$(n, LN2_HIGH, f + kc_fma$(s, kc_fma$(z, ATANH, -f), n * LN2_LOW));
  const REAL special = x == 0 ? -KC_INFINITY : x < 0 ? __builtin_nanf("") : x;
  return ((x > 0) & (x < KC_INFINITY)) ? result : special;
}""",
    "erff": """KC_INLINE float kc_erff(float x) {
  const float size = __builtin_fabsf(x), z = x * x, t = size - 1;
  const float near = kc_fmaf(size, ERF_NEAR, size), far = 1 - kc_expf(ERF_FAR);
  return __builtin_copysignf(size < 1 ? near : size > 4 ? 1 : far, x);
}""",
}
_NEEDS = {"reduced": ("bits",), "exp": ("reduced",), "tanh": ("reduced",), "log": ("bits",), "erf": ("exp",)}

# By their names in the C library.
NAMES = frozenset({"exp", "expf", "log", "logf", "tanh", "tanhf", "erff"})


def definitions(name: str) -> dict[str, str]:
    """Returns, by name, the C that defines `kc_<name>`, after that of the functions which it calls."""
    suffix = "f" if name.endswith("f") else ""
    before = [definitions(needed + suffix) for needed in _NEEDS.get(name.removesuffix("f"), ())]
    return {each: code for found in before for each, code in found.items()} | {name: _definition(name, suffix)}


@cache
def _definition(name: str, suffix: str) -> str:
    kind = _FORMATS[suffix]
    code = _TEMPLATES.get(name) or _TEMPLATES[name.removesuffix("f") + "$"]
    words = {
        "REAL": kind.c_type,
        "BITS": kind.bits_type,
        "BIAS": str(kind.bias),
        "FRACTION": str(kind.fraction_bits),
        "ROUNDER": f"0x1.8p{kind.fraction_bits}$",
        "SMALLEST": f"0x1p{1 - kind.bias}$",
        "LN2_HIGH": f"{kind.ln2[0]}$",
        "LN2_LOW": f"{kind.ln2[1]}$",
        "EXP_LOWEST": f"{kind.exp_range[0]}$",
        "EXP_HIGHEST": f"{kind.exp_range[1]}$",
    }
    polynomials = {
        "EXPM1": ("r", kind.expm1),
        "ATANH": ("z", kind.atanh),
        "ERF_NEAR": ("z", _ERF_NEAR),
        "ERF_FAR": ("t", _ERF_FAR),
    }
    words |= {word: _horner(*polynomial) for word, polynomial in polynomials.items() if word in code}
    for word, text in words.items():
        code = code.replace(word, text)
    return code.replace("$", suffix)


def _horner(variable: str, coefficients: tuple[float, ...]) -> str:
    text = f"{coefficients[-1]}$"
    for coefficient in coefficients[-2::-1]:
        text = f"kc_fma$({text}, {variable}, {coefficient}$)"
    return text
