"""Writes a Kernel as source. A dialect says how rows and lanes map onto its hardware; all else is here.

A kernel goes over rows. Within a row it makes one pass for each level of reductions, in which every
lane gathers its share, and then a last pass for the results that need those. Each pass computes afresh
what it needs, so nothing but the inputs and results is ever in memory. Where a dialect asks for it, a
costly value is spilled for a later pass, into a result array that has not been stored yet.

In the source, pN is an array, nN a loop's size, iN its index, sN_M a stride, cN a number, vN a value and
rN a reduction's accumulator.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

from kernelcache.jitting.codegen import scalars
from kernelcache.jitting.codegen.scalars import C_TYPES, STORED_TYPES
from kernelcache.jitting.planning.kernel import Kernel
from kernelcache.jitting.tracing.ops import COSTLY, REDUCTIONS

# Appended to a kernel's symbol for the variant in which the fast loop has stride 1 in every array.
DENSE = "_dense"


class Accumulator(NamedTuple):
    """The variable in which each lane keeps its running result of one reduction."""

    name: str
    # Among the kernel's reductions.
    position: int
    c_type: str
    identity: str
    # The function that joins two partial results.
    combine: str
    # A float64 sum has no wider type to use, so it also adds up its rounding errors, in `<name>_lost`.
    compensated: bool

    def variables(self) -> list[tuple[str, str]]:
        """Returns the name and the initial value of each variable to declare."""
        variables = [(self.name, self.identity)]
        if self.compensated:
            variables.append((f"{self.name}_lost", "0"))
        return variables

    def gather(self, lane: str, term: str) -> Iterator[str]:
        """Yields the statements that fold `term` into the accumulator. `lane` is its subscript, if any."""
        if self.compensated:
            yield f"{self.name}_lost{lane} += kc_rounding_error({self.name}{lane}, {term});"
        yield f"{self.name}{lane} = {self.combine}({self.name}{lane}, {term});"

    def total(self, lane: str) -> str:
        """Returns the expression of a lane's result, corrected for rounding errors if the sum is compensated."""
        return f"kc_corrected({self.name}{lane}, {self.name}_lost{lane})" if self.compensated else self.name + lane


class Pass(NamedTuple):
    """What is done for each element of a row."""

    lines: list[str]
    # The arrays that the lines read, and those that they write.
    reads: list[int]
    writes: list[int]


class Dialect(Protocol):
    """The parts of a kernel's source that differ between C and CUDA."""

    prelude: str
    half_functions: str
    body_heading: str
    entry_point: str
    # The subscript of this lane's accumulator, within a pass.
    lane: str
    # Whether storing a costly value and loading it again is quicker than computing it again.
    spills_values: bool

    def math(self, name: str) -> tuple[str, dict[str, str]]:
        """Returns what to call for a function of the C math library, and the definitions that this needs."""

    def body_name(self, kernel: Kernel, *, dense: bool) -> str:
        """Returns the name by which the dense or the general variant calls the kernel's body."""

    def caller(self, kernel: Kernel, symbol: str) -> list[str]:
        """Returns the lines that follow the two variants."""

    def element(self, kernel: Kernel, array: int, *, written: bool) -> str:
        """Returns the expression of an array's current element, to be read or written."""

    def extra_parameters(self, kernel: Kernel) -> list[str]:
        """Returns the names of the 64-bit integers that follow the kernel's own parameters."""

    def rows(self, kernel: Kernel, body: list[str]) -> list[str]:
        """Runs `body` for each row, with the row loops' indices set."""

    def each_element(self, kernel: Kernel, body: Pass, *, gathers: bool) -> list[str]:
        """Runs one pass over the row, with the other loops' indices set. `gathers` marks a reduction's pass."""

    def declare(self, kernel: Kernel, accumulator: Accumulator) -> list[str]:
        """Returns the lines that declare and initialize an accumulator."""

    def finish(self, kernel: Kernel, accumulator: Accumulator) -> tuple[list[str], str]:
        """Returns the lines that combine the lanes, and the expression of the result."""

    def once_per_row(self, kernel: Kernel, body: list[str]) -> list[str]:
        """Runs `body` once for each row, not once for each lane."""

    def rows_share_a_scope(self, kernel: Kernel) -> bool:
        """True if `rows` takes several rows at a time, so that a row's values must be set where they are used."""


_COMPENSATION = """KC_INLINE double kc_rounding_error(double a, double b) {
  double sum = a + b, part = sum - a;
  return (a - (sum - part)) + (b - part);
}
KC_INLINE double kc_corrected(double sum, double lost) {
  return lost - lost == 0 ? sum + lost : sum;
}"""


def render(kernel: Kernel, dialect: Dialect, symbol: str) -> str:
    """Returns a kernel's whole source, with a general variant named `symbol` and a dense one."""
    return _Renderer(kernel, dialect).module(symbol)


def block(opening: str, body: Iterable[str]) -> list[str]:
    """Returns `opening { body }`, indented.

    It is one item of several lines, so that nesting does not go over each line again.
    """
    return ["\n".join([opening + " {", *body]).replace("\n", "\n  ") + "\n}"]


def subscripted(kernel: Kernel, array: int) -> str:
    """Returns the expression of an array's element at the current loop indices."""
    terms = [f"i{loop} * s{array}_{loop}" for loop in kernel.arrays[array].loops]
    return f"p{array}[{' + '.join(terms) or 0}]"


def loop_nest(loops: range, body: list[str]) -> list[str]:
    """Wraps `body` in a `for` for each of these loops, the first outermost."""
    for loop in reversed(loops):
        body = block(f"for (long long i{loop} = 0; i{loop} < n{loop}; i{loop}++)", body)
    return body


class _Renderer:
    """The state of `render` for one kernel."""

    def __init__(self, kernel: Kernel, dialect: Dialect) -> None:
        self.kernel = kernel
        self.dialect = dialect
        self.passes = kernel.passes()
        self.dtypes = [value.dtype for value in kernel.values]
        self.functions: dict[str, str] = {}
        # Whether each value changes along the row.
        self.varies: list[bool] = []
        for op, _, operands in kernel.values:
            if op == "load":
                self.varies.append(kernel.spans_row(operands[0]))
            else:
                self.varies.append(
                    op != "number" and op not in REDUCTIONS and any(map(self.varies.__getitem__, operands))
                )
        self.reduction_results: dict[int, str] = {}
        self.definitions: dict[int, str] = {}
        # The array that holds each spilled value.
        self.spilled: dict[int, int] = {}

    def module(self, symbol: str) -> str:
        """Returns the source: the helper functions, the body, its two variants and the dialect's caller."""
        kernel, dialect = self.kernel, self.dialect
        body = dialect.rows(kernel, self._row())
        written = {array for array, _ in kernel.stores}
        parameters = {
            f"p{at}": f"{'' if at in written else 'const '}{STORED_TYPES[array.dtype]}* __restrict__"
            for at, array in enumerate(kernel.arrays)
        }
        parameters |= {f"c{at}": C_TYPES[dtype] for at, dtype in enumerate(kernel.numbers)}
        strides = {f"s{at}_{loop}": loop for at, array in enumerate(kernel.arrays) for loop in array.loops}
        integers = [*(f"n{loop}" for loop in range(kernel.rank)), *strides, *dialect.extra_parameters(kernel)]
        parameters |= dict.fromkeys(integers, "long long")
        declared = ", ".join([f"{c_type} {name}" for name, c_type in parameters.items()])
        dense = ["1" if strides.get(name) == kernel.fast_loop else name for name in parameters]
        general_call = f"{dialect.body_name(kernel, dense=False)}({', '.join(parameters)});"
        dense_call = f"{dialect.body_name(kernel, dense=True)}({', '.join(dense)});"
        conversions = {"float16": dialect.half_functions, "bfloat16": scalars.BFLOAT_FUNCTIONS}
        return "\n".join(
            [
                dialect.prelude,
                *[code for dtype, code in conversions.items() if dtype in self.dtypes],
                *self.functions.values(),
                *block(f"{dialect.body_heading} kc_body({declared})", body),
                *block(f"{dialect.entry_point} {symbol}({declared})", [general_call]),
                *block(f"{dialect.entry_point} {symbol}{DENSE}({declared})", [dense_call]),
                *dialect.caller(kernel, symbol),
                "",
            ]
        )

    def _row(self) -> list[str]:
        kernel, dialect = self.kernel, self.dialect
        last = max(self.passes)
        element_stores = [store for store in kernel.stores if kernel.spans_row(store[0])]
        row_stores = [store for store in kernel.stores if not kernel.spans_row(store[0])]
        # Stores come in the very last pass, as an array may be both read and written.
        needs_own_pass = any(self.passes[value] == last for _, value in element_stores)
        lines: list[str] = []
        known: set[int] = set()
        for done in range(last + 1):
            if not dialect.rows_share_a_scope(kernel):
                ready = [at for at, varies in enumerate(self.varies) if not varies and self.passes[at] == done]
                lines += self._compute(ready, [], known).lines
                known.update(ready)
            if done < last:
                lines += self._gather(
                    done + 1, known, element_stores if done + 1 == last and not needs_own_pass else []
                )
        if needs_own_pass:
            lines += dialect.each_element(kernel, self._compute([], element_stores, known), gathers=False)
        if row_stores:
            lines += dialect.once_per_row(kernel, self._compute([], row_stores, known).lines)
        return lines

    def _gather(self, level: int, known: set[int], stores: list[tuple[int, int]]) -> list[str]:
        kernel, dialect = self.kernel, self.dialect
        reductions = [
            at for at, value in enumerate(kernel.values) if value.op in REDUCTIONS and self.passes[at] == level
        ]
        terms = [kernel.values[at].operands[0] for at in reductions]
        spills = self._to_spill(terms, known) if dialect.spills_values and not stores else []
        before, body, after = list[str](), self._compute(terms, stores + spills, known), list[str]()
        for array, value in spills:
            self.spilled[value] = array
            del self.definitions[value]
        for at, term in zip(reductions, terms):
            op, dtype, _ = kernel.values[at]
            wide = scalars.accumulator_dtype(op, dtype)
            combine = self._function(REDUCTIONS[op], (wide, wide), wide)
            compensated = op == "sum" and dtype == "float64"
            if compensated:
                self.functions["compensation"] = _COMPENSATION
            accumulator = Accumulator(
                f"r{at}", len(self.reduction_results), C_TYPES[wide], scalars.identity(op, wide), combine, compensated
            )
            before += dialect.declare(kernel, accumulator)
            body.lines.extend(accumulator.gather(dialect.lane, f"v{term}"))
            lines, result = dialect.finish(kernel, accumulator)
            after += lines
            self.reduction_results[at] = scalars.cast(wide, dtype, result)
        return before + dialect.each_element(kernel, body, gathers=True) + after

    def _to_spill(self, terms: list[int], known: set[int]) -> list[tuple[int, int]]:
        """Chooses the costly values of this pass to spill, as pairs of an array and a value.

        The array is one that the kernel only writes, and whose result needs that value.
        """
        kernel, pairs = self.kernel, dict[int, int]()
        costly = {at for at in self._needed(terms, known) if kernel.values[at].op in COSTLY} - self.spilled.keys()
        taken = {value.operands[0] for value in kernel.values if value.op == "load"} | set(self.spilled.values())
        for array, result in kernel.stores if costly else ():
            dtype, loops = kernel.arrays[array]
            if array not in taken and len(loops) == kernel.rank:
                shared = costly.intersection(self._needed([result], known)) - pairs.keys()
                if fitting := [at for at in shared if kernel.values[at].dtype == dtype]:
                    pairs[max(fitting)] = array
        return [(array, value) for value, array in pairs.items()]

    def _compute(self, values: list[int], stores: list[tuple[int, int]], known: set[int]) -> Pass:
        kernel, lines, reads = self.kernel, [], []
        for at in self._needed([*values, *[value for _, value in stores]], known):
            op, dtype, operands = kernel.values[at]
            if at not in self.definitions:
                self.definitions[at] = f"const {C_TYPES[dtype]} v{at} = {self._expression(at)};"
            lines.append(self.definitions[at])
            if op == "load" or at in self.spilled:
                reads.append(self.spilled.get(at, operands[0]))
        for array, value in stores:
            stored = scalars.stored(kernel.arrays[array].dtype, f"v{value}")
            lines.append(f"{self.dialect.element(kernel, array, written=True)} = {stored};")
        return Pass(lines, reads, [array for array, _ in stores])

    def _needed(self, wanted: list[int], known: set[int]) -> list[int]:
        """Returns the wanted values and those that they depend on, in order, except the `known` ones in scope."""
        needed, pending = set[int](), list(wanted)
        while pending:
            if (at := pending.pop()) not in needed and at not in known:
                needed.add(at)
                op, _, operands = self.kernel.values[at]
                if op not in ("load", "number") and op not in REDUCTIONS and at not in self.spilled:
                    pending += operands
        return sorted(needed)

    def _expression(self, at: int) -> str:
        op, dtype, operands = self.kernel.values[at]
        if op == "load" or at in self.spilled:
            array = self.spilled.get(at, operands[0])
            return scalars.loaded(dtype, self.dialect.element(self.kernel, array, written=False))
        if op == "number":
            return f"c{operands[0]}"
        if op in REDUCTIONS:
            return self.reduction_results[at]
        dtypes = tuple(map(self.dtypes.__getitem__, operands))
        if op == "cast":
            return scalars.cast(dtypes[0], dtype, f"v{operands[0]}")
        arguments = ", ".join(map("v{}".format, operands))
        return scalars.rounded(dtype, f"{self._function(op, dtypes, dtype)}({arguments})")

    def _function(self, op: str, operand_dtypes: tuple[str, ...], dtype: str) -> str:
        name, definitions = scalars.function(op, operand_dtypes, dtype, self.dialect.math)
        self.functions |= definitions
        return name
