"""Writes out the CPU's own math functions for float32 or float64, from their templates."""

import re
from functools import cache

from kernelcache.jitting.codegen import c_math_power
from kernelcache.jitting.codegen.c_math_source import CALLED, FUNCTIONS, NEEDS, POLYNOMIALS, WORDS
from kernelcache.jitting.codegen.dialect import block
from kernelcache.jitting.tracing.ops import OPS

_INLINED = ("exp", "expm1", "log", "log1p", "tanh")
# By their names in the C library.
NAMES = frozenset({"erff", *(name + suffix for name in (*_INLINED, *CALLED) for suffix in WORDS)})
OPS_THAT_USE_IT = frozenset(
    op for op, code in OPS.items() if any(f"{name}f" in NAMES for name in re.findall(r"\{(\w+)\}", code.get("f", "")))
)

# The x86-64 vector ABI's letter for each instruction set, the bytes in its vectors, and a variant's attribute.
# Loops call the variants for AVX2 and AVX-512. Those with None serve at most a loop's last few elements.
_VECTOR_ABI = (("b", 16, None), ("c", 32, None), ("d", 32, ""), ("e", 64, "KC_AVX512 "))


@cache
def definitions(name: str) -> dict[str, str]:
    """Returns, by name, the C that defines `kc_<name>`, after that of the functions which it calls."""
    stem = name.removesuffix("f")
    suffix = name[len(stem) :]
    found: dict[str, str] = {}
    for needed in NEEDS.get(name) or NEEDS.get(f"{stem}$", ()):
        found |= definitions(needed.replace("$", suffix))
    template = (
        _with_variants(stem, 4 if suffix else 8) if stem in CALLED else FUNCTIONS.get(name) or FUNCTIONS[f"{stem}$"]
    )
    code = re.sub(r"\b([A-Z]\w+)(?:\((\w)\))?", lambda match: _filled(match, suffix), template.replace("$", suffix))
    return found | {name: code}


def _filled(match: re.Match[str], suffix: str) -> str:
    """Returns the text for a word in capitals: a constant, a polynomial by Horner's rule, or else the word itself."""
    word, variable = match.groups()
    if word not in POLYNOMIALS:
        return WORDS[suffix].get(match[0], match[0])
    *lower, highest = POLYNOMIALS[word]
    text = f"{highest}{suffix}"
    for coefficient in reversed(lower):
        text = f"kc_fma{suffix}({text}, {variable}, {coefficient}{suffix})"
    return text


def _with_variants(name: str, itemsize: int) -> str:
    """Returns the template of a function that has vector variants, all of which give the same bits.

    GCC is told that the variants exist, and calls them by the names that the vector ABI gives them. It would write
    its own if it saw the scalar function's body, so that goes by another name in C. Elsewhere the C library serves.
    """
    letters, value = CALLED[name]
    from_library = f"__builtin_{name}$({', '.join(letters)})"
    parameters = ", ".join(f"REAL {letter}" for letter in letters)
    has_tables = (name, itemsize) == ("pow", 4)
    definition, for_one = "", [f"const REAL result = {value};", f"return result == result ? result : {from_library};"]
    if has_tables:
        definition, for_one = c_math_power.for_one(from_library)
    lines = [
        "#ifdef KC_GCC_VECTORS",
        "#pragma GCC visibility push(hidden)",
        f'REAL kc_{name}$({parameters}) __attribute__((const, nothrow, simd("notinbranch")));',
        f'REAL kc_one_{name}$({parameters}) __asm__("kc_{name}$");',
        *definition.splitlines(),
        *block(f"__attribute__((noinline)) REAL kc_one_{name}$({parameters})", for_one),
    ]
    for abi, size, attribute in _VECTOR_ABI:
        lanes, vector = size // itemsize, f"kc_{name}$_{abi}"
        operands = ", ".join(f"{letter} = {letter}s.each[lane]" for letter in letters)
        # A loop that had been unrolled would not be vectorized.
        each_lane = f'_Pragma("GCC unroll 1") for (int lane = 0; lane < {lanes}; lane++) {{ const REAL {operands};'
        unions = ", ".join(f"{letter}s = {{ all_{letter} }}" for letter in letters)
        body = [f"union {{ {vector} all; REAL each[{lanes}]; }} result, {unions};"]
        if attribute is None:
            body.append(f"{each_lane} result.each[lane] = kc_one_{name}$({', '.join(letters)}); }}")
            body.append("return result.all;")
        elif has_tables:
            definition, body = c_math_power.for_vector(lanes, attribute, from_library)
            lines.append(definition)
        else:
            is_nan = "result.each[lane] != result.each[lane]"
            body += [
                "BITS any_nan = 0;",
                f"{each_lane} result.each[lane] = {value}; }}",
                f"{each_lane} any_nan |= {is_nan} ? (BITS)-1 : 0; }}",
                "if (__builtin_expect(!any_nan, 1)) return result.all;",
                f"{each_lane} if ({is_nan}) result.each[lane] = {from_library}; }}",
                "return result.all;",
            ]
        symbol = f"_ZGV{abi}N{lanes}{'v' * len(letters)}_kc_{name}$"
        heading = f"{attribute or ''}{vector} {symbol}({', '.join(f'{vector} all_{letter}' for letter in letters)})"
        lines.append(f"typedef REAL {vector} __attribute__((vector_size({size})));")
        lines += block(heading, body)
    return "\n".join([*lines, "#pragma GCC visibility pop", "#else", f"#define kc_{name}$ __builtin_{name}$", "#endif"])
