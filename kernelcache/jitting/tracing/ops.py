"""The op table: one row for each elementwise op, named as its ufunc, with its C for each kind of dtype.

A row's code is an expression, or a function body if it has a `return`. The operands are a, b and c.
{T} is their type; {U} is an unsigned type at least as wide as it and as int, in which overflow wraps;
{BITS} is their width; any other {name} is that function of the C math library, at {T}'s precision.
A 16-bit float is computed as a float32 and then rounded, as NumPy does.
"""

import re

# Code by the kind of the operands' dtype: b, i, u or f.
Op = dict[str, str]


def _op(**code: str) -> Op:
    """Builds a row of the op table. Each keyword is a string of the dtype kinds that share its code."""
    return {kind: text for kinds, text in code.items() for kind in kinds}


def _math(name: str, operands: str = "a") -> Op:
    return _op(f=f"{{{name}}}({operands})")


# Python's floor division and modulo, derived from fmod so that a == q * b + r holds as in NumPy.
_FLOAT_FLOOR_DIVIDE = """if (b == 0) return a / b;
{T} r = {fmod}(a, b), q = (a - r) / b;
if (r != 0 && (r < 0) != (b < 0)) q -= 1;
if (q == 0) return {copysign}(({T})0, a / b);
{T} whole = {floor}(q);
return q - whole > ({T})0.5 ? whole + 1 : whole;"""
_FLOAT_REMAINDER = """{T} r = {fmod}(a, b);
if (r == 0) return {copysign}(({T})0, b);
return (r < 0) != (b < 0) ? r + b : r;"""
# Dividing by 0 gives 0, as in NumPy. -1 is taken apart because the smallest integer over it traps.
_INT_FLOOR_DIVIDE = """if (b == 0) return 0;
if (b == -1) return 0 - ({U})a;
return a / b - (a % b != 0 && (a < 0) != (b < 0));"""
_INT_REMAINDER = """if (b == 0 || b == -1) return 0;
{T} r = a % b;
return r != 0 && (r < 0) != (b < 0) ? r + b : r;"""
_UINT_POWER = """{U} result = 1, base = ({U})a;
for ({U} n = ({U})b; n; n >>= 1, base *= base) if (n & 1) result *= base;
return result;"""
# NumPy raises for a negative exponent. A kernel cannot, so it gives the quotient rounded toward zero.
_INT_POWER = "if (b < 0 && a != 1 && a != -1) return 0;\n" + _UINT_POWER
_LOGADDEXP = """if (a == b) return a + ({T})0.6931471805599453;
return (a > b ? a : b) + {log1p}({exp}(-{fabs}(a - b)));"""
# A float32 over a float64, rounded to float32. If the divisor's bits show that it is a float32 from 1 up, as nearly
# every count is, dividing by that gives the same result.
_DIVIDE_BY_DOUBLE = """const union {{ double value; unsigned long long bits; }} divisor = {{ b }};
if ((divisor.bits & 0x1fffffff) == 0 && (divisor.bits >> 52) - 1023 < 127) return a / (float)b;
return a / b;"""
_TO_RADIANS = _op(f="a * (({T})3.141592653589793 / 180)")
_TO_DEGREES = _op(f="a * (180 / ({T})3.141592653589793)")

OPS: dict[str, Op] = {
    "add": _op(b="a | b", iu="({U})a + ({U})b", f="a + b"),
    "subtract": _op(iu="({U})a - ({U})b", f="a - b"),
    "multiply": _op(b="a & b", iu="({U})a * ({U})b", f="a * b"),
    "divide": _op(f="a / b"),
    "floor_divide": _op(i=_INT_FLOOR_DIVIDE, u="b ? a / b : 0", f=_FLOAT_FLOOR_DIVIDE),
    "remainder": _op(i=_INT_REMAINDER, u="b ? a % b : 0", f=_FLOAT_REMAINDER),
    "fmod": _op(i="b == 0 || b == -1 ? 0 : a % b", u="b ? a % b : 0", f="{fmod}(a, b)"),
    "power": _op(i=_INT_POWER, u=_UINT_POWER, f="{pow}(a, b)"),
    "float_power": _math("pow", "a, b"),
    "negative": _op(iu="0 - ({U})a", f="-a"),
    "positive": _op(iuf="a"),
    "conjugate": _op(iuf="a"),
    "absolute": _op(bu="a", i="a < 0 ? 0 - ({U})a : ({U})a", f="{fabs}(a)"),
    "fabs": _math("fabs"),
    "sign": _op(i="(a > 0) - (a < 0)", u="a > 0", f="a != a ? a : ({T})((a > 0) - (a < 0))"),
    "square": _op(iu="({U})a * ({U})a", f="a * a"),
    "reciprocal": _op(i="a == 1 || a == -1 ? a : 0", u="a == 1", f="1 / a"),
    "maximum": _op(biu="a > b ? a : b", f="((a > b) | (a != a)) ? a : b"),
    "minimum": _op(biu="a < b ? a : b", f="((a < b) | (a != a)) ? a : b"),
    "fmax": _op(biu="a > b ? a : b", f="a > b || b != b ? a : b"),
    "fmin": _op(biu="a < b ? a : b", f="a < b || b != b ? a : b"),
    "floor": _op(biu="a", f="{floor}(a)"),
    "ceil": _op(biu="a", f="{ceil}(a)"),
    "trunc": _op(biu="a", f="{trunc}(a)"),
    "rint": _math("rint"),
    "copysign": _math("copysign", "a, b"),
    "heaviside": _op(f="a != a ? a : a == 0 ? b : ({T})(a > 0)"),
    "sqrt": _math("sqrt"),
    "cbrt": _math("cbrt"),
    "hypot": _math("hypot", "a, b"),
    "exp": _math("exp"),
    "exp2": _math("exp2"),
    "expm1": _math("expm1"),
    "log": _math("log"),
    "log2": _math("log2"),
    "log10": _math("log10"),
    "log1p": _math("log1p"),
    "logaddexp": _op(f=_LOGADDEXP),
    "sin": _math("sin"),
    "cos": _math("cos"),
    "tan": _math("tan"),
    "arcsin": _math("asin"),
    "arccos": _math("acos"),
    "arctan": _math("atan"),
    "arctan2": _math("atan2", "a, b"),
    "sinh": _math("sinh"),
    "cosh": _math("cosh"),
    "tanh": _math("tanh"),
    "arcsinh": _math("asinh"),
    "arccosh": _math("acosh"),
    "arctanh": _math("atanh"),
    "deg2rad": _TO_RADIANS,
    "radians": _TO_RADIANS,
    "rad2deg": _TO_DEGREES,
    "degrees": _TO_DEGREES,
    "equal": _op(biuf="a == b"),
    "not_equal": _op(biuf="a != b"),
    "less": _op(biuf="a < b"),
    "less_equal": _op(biuf="a <= b"),
    "greater": _op(biuf="a > b"),
    "greater_equal": _op(biuf="a >= b"),
    "isnan": _op(biu="0", f="a != a"),
    "isinf": _op(biu="0", f="a == a && a - a != 0"),
    "isfinite": _op(biu="1", f="a - a == 0"),
    "signbit": _op(f="{copysign}(({T})1, a) < 0"),
    "logical_and": _op(biuf="(a != 0) & (b != 0)"),
    "logical_or": _op(biuf="(a != 0) | (b != 0)"),
    "logical_xor": _op(biuf="(a != 0) ^ (b != 0)"),
    "logical_not": _op(biuf="a == 0"),
    "bitwise_and": _op(biu="a & b"),
    "bitwise_or": _op(biu="a | b"),
    "bitwise_xor": _op(biu="a ^ b"),
    "invert": _op(b="!a", iu="~a"),
    "left_shift": _op(iu="({U})b < {BITS} ? ({U})a << b : 0"),
    "right_shift": _op(i="({U})b < {BITS} ? a >> b : -(a < 0)", u="b < {BITS} ? a >> b : 0"),
    # From scipy.special.
    "erf": _math("erf"),
    "erfc": _math("erfc"),
    "expit": _op(f="1 / (1 + {exp}(-a))"),
    # No ufunc has these names. `where` takes its condition last, as a bool.
    "where": _op(biuf="c ? a : b"),
    "sum_of_one": _op(biu="a", f="a + 0"),
    "cube": _op(iu="({U})a * ({U})a * ({U})a", f="a * a * a"),
    "fourth_power": _op(iu="({U})a * ({U})a * ({U})a * ({U})a", f="(a * a) * (a * a)"),
    # NumPy takes these short cuts for a scalar exponent, and sqrt differs from pow at -0.0 and -inf.
    "scalar_power": _op(f="b == 2 ? a * a : b == ({T})0.5 ? {sqrt}(a) : {pow}(a, b)"),
    "divide_by_double": _op(f=_DIVIDE_BY_DOUBLE),
}

COMPARISONS = frozenset({"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"})
# Calls into the math library that take many times as long as a load.
COSTLY = frozenset(
    name
    for name, op in OPS.items()
    if re.search(r"\{(?:a?(?:sin|cos|tan)|exp|log|pow|erf|cbrt|hypot|fmod)", op.get("f", ""))
)
# The exponents that are part of a kernel's signature when written as integer literals.
SMALL_POWERS = {2: "square", 3: "cube", 4: "fourth_power"}
# Each reduction, and the op that combines two of its partial results.
REDUCTIONS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
# Each running total, and the reduction whose every step it keeps.
SCANS = {"cumsum": "sum", "cumprod": "prod"}
# Each write at indices, and the op that combines an element with its update. A plain scatter replaces the element.
SCATTERS = {"scatter": "", **{f"{name}_at": name for name in ("add", "multiply", "maximum", "minimum")}}
