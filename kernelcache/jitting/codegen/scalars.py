"""The C for one element: types, casts and the op table's functions. It is the same in both dialects."""

from collections.abc import Callable
from functools import cache

from kernelcache.jitting.tracing.ops import OPS

# For a function of the C math library: what to call in its place, and the definitions that this needs.
Math = Callable[[str], tuple[str, dict[str, str]]]

# The type of a value in a register. float16 is held as a float that has been rounded to float16.
C_TYPES = {
    "bool": "unsigned char", "int8": "signed char", "int16": "short", "int32": "int", "int64": "long long",
    "uint8": "unsigned char", "uint16": "unsigned short", "uint32": "unsigned int",
    "uint64": "unsigned long long", "float16": "float", "float32": "float", "float64": "double",
}  # fmt: skip
STORED_TYPES = C_TYPES | {"float16": "unsigned short"}


def loaded(dtype: str, element: str) -> str:
    """Returns the expression that converts an element in memory to its register type."""
    if dtype == "float16":
        return f"kc_from_half({element})"
    # Any byte can stand in a bool array, and the ops count on 0 or 1.
    return f"{element} != 0" if dtype == "bool" else element


def stored(dtype: str, value: str) -> str:
    """Returns the expression that converts a value in a register to its type in memory."""
    return f"kc_to_half({value})" if dtype == "float16" else value


def rounded(dtype: str, value: str) -> str:
    """Returns the expression of `value` rounded to `dtype`. Only float16 needs it, as it is computed as a float."""
    return f"kc_from_half(kc_to_half({value}))" if dtype == "float16" else value


def cast(source: str, dtype: str, value: str) -> str:
    """Returns the expression that converts `value` from `source` to `dtype` as NumPy does."""
    if source == dtype:
        return value
    if dtype == "bool":
        return f"{value} != 0"
    if dtype == "float16":
        # Going through float would round a double twice.
        return f"kc_from_half(kc_double_to_half({value}))" if source == "float64" else rounded(dtype, f"(float){value}")
    if source[0] == "f" and dtype[0] != "f":
        # By way of a signed type, so that a negative value wraps as it does in NumPy and does not saturate.
        if dtype == "uint64":
            return f"{value} < 0 ? (unsigned long long)(long long){value} : (unsigned long long){value}"
        value = f"({'long long' if dtype in ('int64', 'uint32') else 'int'}){value}"
    return f"({C_TYPES[dtype]}){value}"


def accumulator_dtype(op: str, dtype: str) -> str:
    """Returns the dtype in which a reduction accumulates.

    Sums of floats are kept in float64, which makes them at least as accurate as NumPy's pairwise ones.
    """
    if dtype[0] == "f":
        return "float64" if op == "sum" or dtype == "float64" else "float32"
    return dtype


def identity(op: str, dtype: str) -> str:
    """Returns the expression of the value from which a reduction starts."""
    if op in ("sum", "prod") or dtype == "bool":
        return "0" if op in ("sum", "max") else "1"
    if dtype[0] == "f":
        return "-KC_INFINITY" if op == "max" else "KC_INFINITY"
    if dtype[0] == "u":
        return "0" if op == "max" else f"({C_TYPES[dtype]})-1"
    largest = 2 ** (_bits(dtype) - 1) - 1
    return f"-{largest}LL - 1" if op == "max" else f"{largest}LL"


@cache
def function(op: str, operand_dtypes: tuple[str, ...], result_dtype: str, math: Math) -> tuple[str, dict[str, str]]:
    """Returns the name of an op's C function, and by name its definition and those that must come before it."""
    dtype = operand_dtypes[0]
    name = f"kc_{op}_{dtype}"
    placeholders = _Placeholders(dtype, math)
    code = OPS[op][dtype[0]].format_map(placeholders)
    if "return" not in code:
        code = f"return {code};"
    parameters = ", ".join(f"{C_TYPES[each]} {letter}" for each, letter in zip(operand_dtypes, "abc"))
    body = code.replace("\n", "\n  ")
    definition = f"KC_INLINE {C_TYPES[result_dtype]} {name}({parameters}) {{\n  {body}\n}}"
    return name, placeholders.needed | {name: definition}


class _Placeholders(dict[str, str]):
    """The text for each placeholder in an op's code. It collects the math functions' definitions in `needed`."""

    def __init__(self, dtype: str, math: Math) -> None:
        bits = _bits(dtype)
        super().__init__(T=C_TYPES[dtype], U="unsigned long long" if bits == 64 else "unsigned int", BITS=str(bits))
        self._math = math
        self._suffix = "" if dtype == "float64" else "f"
        self.needed: dict[str, str] = {}

    def __missing__(self, name: str) -> str:
        called, definitions = self._math(name + self._suffix)
        self.needed |= definitions
        return called


def _bits(dtype: str) -> int:
    return 8 if dtype == "bool" else int(dtype.lstrip("uintfloa"))
