"""The C for one element: types, casts and the op table's functions. It is the same in both dialects."""

from collections.abc import Callable
from functools import cache

from kernelcache.jitting.tracing.dtypes import TYPES
from kernelcache.jitting.tracing.ops import OPS

# For a function of the C math library: what to call in its place, and the definitions that this needs.
Math = Callable[[str], tuple[str, dict[str, str]]]

# The type of a value in a register, where a 16-bit float is a float that has been rounded, and its type in memory.
C_TYPES = {name: row.c_type for name, row in TYPES.items()}
STORED_TYPES = {name: row.stored_type for name, row in TYPES.items()}

# In integer arithmetic, which every processor and GPU has. A bfloat16 is the upper half of a float.
BFLOAT_FUNCTIONS = """typedef union { float value; unsigned int bits; } kc_wide_bfloat;
KC_INLINE float kc_from_bfloat(unsigned short bits) {
  kc_wide_bfloat wide;
  wide.bits = (unsigned int)bits << 16;
  return wide.value;
}
KC_INLINE unsigned short kc_to_bfloat(float value) {
  kc_wide_bfloat wide = { value };
  return (value != value ? wide.bits | 0x400000u : wide.bits + 0x7fffu + (wide.bits >> 16 & 1u)) >> 16;
}
KC_INLINE unsigned short kc_double_to_bfloat(double value) {
  /* Cutting toward zero and marking the cut in the last bit leaves the second rounding exact. */
  kc_wide_bfloat near = { (float)value };
  if (value < 0 ? near.value < value : near.value > value) near.bits -= 1;
  if (near.value != value) near.bits |= 1;
  return kc_to_bfloat(near.value);
}"""


def loaded(dtype: str, element: str) -> str:
    """Returns the expression that converts an element in memory to its register type."""
    if narrow := TYPES[dtype].narrow:
        return f"kc_from_{narrow}({element})"
    # Any byte can stand in a bool array, and the ops count on 0 or 1.
    return f"{element} != 0" if dtype == "bool" else element


def stored(dtype: str, value: str) -> str:
    """Returns the expression that converts a value in a register to its type in memory."""
    narrow = TYPES[dtype].narrow
    return f"kc_to_{narrow}({value})" if narrow else value


def rounded(dtype: str, value: str) -> str:
    """Returns the expression of `value` rounded to `dtype`. Only a 16-bit float needs it."""
    return loaded(dtype, stored(dtype, value)) if TYPES[dtype].narrow else value


def cast(source: str, dtype: str, value: str) -> str:
    """Returns the expression that converts `value` from `source` to `dtype` as NumPy does."""
    if source == dtype:
        return value
    if dtype == "bool":
        return f"{value} != 0"
    given, wanted = TYPES[source], TYPES[dtype]
    if wanted.narrow:
        # Going through float would round twice. An integer that a float cannot hold is beyond float16's range.
        if source == "float64" or (dtype != "float16" and given.kind != "f" and given.itemsize > 2):
            return loaded(dtype, f"kc_double_to_{wanted.narrow}({value})")
        return rounded(dtype, f"(float){value}")
    if given.kind == "f" and wanted.kind != "f":
        # By way of a signed type, so that a negative value wraps as it does in NumPy and does not saturate.
        if dtype == "uint64":
            return f"{value} < 0 ? (unsigned long long)(long long){value} : (unsigned long long){value}"
        value = f"({'long long' if dtype in ('int64', 'uint32') else 'int'}){value}"
    return f"({wanted.c_type}){value}"


def accumulator_dtype(op: str, dtype: str) -> str:
    """Returns the dtype in which a reduction accumulates.

    Sums of floats are kept in float64, which makes them at least as accurate as NumPy's pairwise ones.
    """
    if TYPES[dtype].kind == "f":
        return "float64" if op == "sum" or dtype == "float64" else "float32"
    return dtype


def identity(op: str, dtype: str) -> str:
    """Returns the expression of the value from which a reduction starts."""
    kind = TYPES[dtype].kind
    if op in ("sum", "prod") or kind == "b":
        return "0" if op in ("sum", "max") else "1"
    if kind == "f":
        return "-KC_INFINITY" if op == "max" else "KC_INFINITY"
    if kind == "u":
        return "0" if op == "max" else f"({C_TYPES[dtype]})-1"
    largest = 2 ** (8 * TYPES[dtype].itemsize - 1) - 1
    return f"-{largest}LL - 1" if op == "max" else f"{largest}LL"


@cache
def function(op: str, operand_dtypes: tuple[str, ...], result_dtype: str, math: Math) -> tuple[str, dict[str, str]]:
    """Returns the name of an op's C function, and by name its definition and those that must come before it."""
    dtype = operand_dtypes[0]
    name = f"kc_{op}_{dtype}"
    placeholders = _Placeholders(dtype, math)
    code = OPS[op][TYPES[dtype].kind].format_map(placeholders)
    if "return" not in code:
        code = f"return {code};"
    parameters = ", ".join(f"{C_TYPES[each]} {letter}" for each, letter in zip(operand_dtypes, "abc"))
    body = code.replace("\n", "\n  ")
    definition = f"KC_INLINE {C_TYPES[result_dtype]} {name}({parameters}) {{\n  {body}\n}}"
    return name, placeholders.needed | {name: definition}


def update_function(op: str, dtype: str, term_dtype: str, math: Math) -> tuple[str, dict[str, str]]:
    """As `function`, for one that takes an element as it is stored and a term, and gives the element to store.

    Like `ufunc.at`, it computes in the term's dtype.
    """
    combine, definitions = function(op, (term_dtype, term_dtype), term_dtype, math)
    name, stored_type = f"kc_{op}_{term_dtype}_into_{dtype}", STORED_TYPES[dtype]
    combined = rounded(term_dtype, f"{combine}({cast(dtype, term_dtype, 'old')}, term)")
    definition = f"""KC_INLINE {stored_type} {name}({stored_type} element, {C_TYPES[term_dtype]} term) {{
  const {C_TYPES[dtype]} old = {loaded(dtype, "element")};
  const {C_TYPES[term_dtype]} combined = {combined};
  return {stored(dtype, cast(term_dtype, dtype, "combined"))};
}}"""
    return name, definitions | {name: definition}


class _Placeholders(dict[str, str]):
    """The text for each placeholder in an op's code. It collects the math functions' definitions in `needed`."""

    def __init__(self, dtype: str, math: Math) -> None:
        bits = 8 * TYPES[dtype].itemsize
        super().__init__(T=C_TYPES[dtype], U="unsigned long long" if bits == 64 else "unsigned int", BITS=str(bits))
        self._math = math
        self._suffix = "" if dtype == "float64" else "f"
        self.needed: dict[str, str] = {}

    def __missing__(self, name: str) -> str:
        called, definitions = self._math(name + self._suffix)
        self.needed |= definitions
        return called
