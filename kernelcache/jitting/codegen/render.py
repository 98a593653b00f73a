"""Writes a Kernel as source. A dialect says how rows and lanes map onto its hardware; all else is here.

A kernel goes over rows. Within a row it makes one pass for each level of reductions, in which every
lane gathers its share, and then a last pass for the results that need those. Each pass computes afresh
what it needs, so nothing but the inputs and results is ever in memory. A dialect can avoid that in two ways:
it spills a costly value into a result array that has not been stored yet, or it holds values in registers, as hN.
"""

from kernelcache.jitting.codegen import scalars
from kernelcache.jitting.codegen.dialect import DENSE, Accumulator, Dialect, Pass, block
from kernelcache.jitting.codegen.passes import RowPass, Store, carried_values, needed, schedule_of
from kernelcache.jitting.codegen.scalars import C_TYPES, STORED_TYPES
from kernelcache.jitting.planning.kernel import Kernel, Value
from kernelcache.jitting.tracing.dtypes import TYPES
from kernelcache.jitting.tracing.ops import COSTLY, REDUCTIONS, SCANS, SCATTERS

_COMPENSATION = """KC_INLINE double kc_rounding_error(double a, double b) {
  double sum = a + b, part = sum - a;
  return (a - (sum - part)) + (b - part);
}
KC_INLINE double kc_corrected(double sum, double lost) {
  return lost - lost == 0 ? sum + lost : sum;
}"""

# Indices are checked before a kernel runs. These keep it inside its arrays even if another thread changes them
# meanwhile, and drop the writes that `_last_of_repeats` moves out of range.
_INDEXING = """KC_INLINE int kc_inside(long long index, long long size) { return index >= -size && index < size; }
KC_INLINE long long kc_nearest(long long index, long long size) {
  index = index < 0 ? index + size : index;
  return index < 0 ? 0 : index < size ? index : size - 1;
}"""


def render(kernel: Kernel, dialect: Dialect, symbol: str) -> str:
    """Returns a kernel's whole source: helper functions, then each body with a general and a dense entry point."""
    parameters = _parameters(kernel, dialect)
    declared = ", ".join([f"{c_type} {name}" for name, c_type in parameters.items()])
    fast_strides = {f"s{at}_{kernel.fast_loop}" for at in range(len(kernel.arrays))}
    dense_arguments = ["1" if name in fast_strides else name for name in parameters]
    functions: dict[str, str] = {}
    bodies = []
    for variant in dialect.variants(kernel):
        body = variant.rows(kernel, _Renderer(kernel, variant, functions).row())
        general_call = f"{variant.body_name(kernel, dense=False)}({', '.join(parameters)});"
        dense_call = f"{variant.body_name(kernel, dense=True)}({', '.join(dense_arguments)});"
        bodies += block(f"{variant.body_heading} kc_body{variant.suffix}({declared})", body)
        bodies += block(f"{variant.entry_point} {symbol}{variant.suffix}({declared})", [general_call])
        bodies += block(f"{variant.entry_point} {symbol}{variant.suffix}{DENSE}({declared})", [dense_call])
    conversions = {"float16": dialect.half_functions, "bfloat16": scalars.BFLOAT_FUNCTIONS}
    dtypes = {value.dtype for value in kernel.values}
    return "\n".join(
        [
            dialect.prelude,
            *[code for dtype, code in conversions.items() if dtype in dtypes],
            *functions.values(),
            *bodies,
            *dialect.caller(kernel, symbol),
            "",
        ]
    )


def _parameters(kernel: Kernel, dialect: Dialect) -> dict[str, str]:
    """Returns the C type of each of a kernel's parameters, by name."""
    written = {array for array, _ in kernel.stores}
    parameters = {
        f"p{at}": f"{'' if at in written else 'const '}{STORED_TYPES[array.dtype]}* __restrict__"
        for at, array in enumerate(kernel.arrays)
    }
    parameters |= {f"c{at}": C_TYPES[dtype] for at, dtype in enumerate(kernel.numbers)}
    integers = [
        *[f"n{loop}" for loop in range(kernel.rank)],
        *[f"s{at}_{loop}" for at, array in enumerate(kernel.arrays) for loop in array.loops],
        *[f"{letter}{at}_{axis}" for at, count in kernel.tables.items() for axis in range(count) for letter in "mt"],
        *dialect.extra_parameters(kernel),
    ]
    return parameters | dict.fromkeys(integers, "long long")


def _with_narrow_division(kernel: Kernel) -> Kernel:
    """Rewrites the end of a float32 mean, which divides in float64, as one op that rarely needs to."""
    values = list(kernel.values)
    for at, (op, dtype, operands) in enumerate(kernel.values):
        if (op, dtype) == ("cast", "float32") and (quotient := values[operands[0]])[:2] == ("divide", "float64"):
            total, count = quotient.operands
            if values[total].op == "cast" and values[count].op == "number":
                (narrow,) = values[total].operands
                if values[narrow].dtype == "float32":
                    values[at] = Value("divide_by_double", dtype, (narrow, count))
    return kernel._replace(values=tuple(values))


class _Renderer:
    """Writes one body of a kernel. It adds the functions that the body calls to `functions`."""

    def __init__(self, kernel: Kernel, dialect: Dialect, functions: dict[str, str]) -> None:
        self.kernel = kernel = _with_narrow_division(kernel) if dialect.pair_functions else kernel
        self.dialect = dialect
        self.functions = functions
        self.schedule = schedule_of(kernel)
        self.dtypes = [value.dtype for value in kernel.values]
        # The values that are in scope for the whole row.
        self.known: set[int] = set()
        # The expression that fetches each value that is not computed where it is used.
        self.kept: dict[int, str] = {}
        # The array that holds each spilled value.
        self.spilled: dict[int, int] = {}
        self.to_hold = carried_values(kernel) if dialect.held_at else {}
        self.definitions: dict[int, str] = {}
        self.accumulators = 0

    def row(self) -> list[str]:
        """Returns all that is done for one row."""
        lines = [f"{C_TYPES[self.dtypes[at]]} h{at}[HELD];" for at in self.to_hold]
        lines += self._row_values(0)
        for level, row_pass in enumerate(self.schedule.passes, 1):
            lines += self._pass(level, row_pass)
            lines += self._row_values(level)
        if row_stores := self.schedule.row_stores:
            lines += self.dialect.once_per_row(self.kernel, self._compute([], row_stores).lines)
        return lines

    def _row_values(self, level: int) -> list[str]:
        """Computes the values that are the same all along the row, and are known after that many passes."""
        if self.dialect.rows_share_a_scope(self.kernel):
            return []
        levels, varies = self.schedule.levels, self.schedule.varies
        ready = [at for at in range(len(levels)) if levels[at] == level and not varies[at]]
        lines = self._compute(ready, []).lines
        self.known.update(ready)
        return lines

    def _pass(self, level: int, row_pass: RowPass) -> list[str]:
        kernel, dialect, (reductions, stores) = self.kernel, self.dialect, row_pass
        terms = [kernel.values[at].operands[0] for at in reductions]
        spills = self._to_spill(terms) if dialect.spills_values and not stores else []
        before, body, after = list[str](), self._compute(terms, stores + spills, level), list[str]()
        for array, at in spills:
            self.spilled[at] = array
            self._keep(at, scalars.loaded(self.dtypes[at], dialect.element(kernel, array, written=False)))
        for at, passes in self.to_hold.items():
            if passes.start == level - 1:
                body.lines.append(f"h{at}{dialect.held_at} = v{at};")
                self._keep(at, f"h{at}{dialect.held_at}")
        for at, term in zip(reductions, terms):
            accumulator, wide = self._accumulator(at, level)
            before += dialect.declare(kernel, accumulator)
            body.lines.extend(accumulator.gather(dialect.lane, f"v{term}"))
            lines, result = dialect.finish(kernel, accumulator)
            after += lines
            if accumulator.c_type == "kc_pair":
                result = f"kc_pair_total({result})"
            self._keep(at, scalars.cast(wide, self.dtypes[at], result))
        if kernel.values[-1].op in SCANS:
            before += dialect.declare(kernel, self._running_total(len(kernel.values) - 1))
        return before + dialect.each_element(kernel, body, gathers=bool(before)) + after

    def _keep(self, at: int, expression: str) -> None:
        self.kept[at] = expression
        self.definitions.pop(at, None)

    def _accumulator(self, at: int, level: int) -> tuple[Accumulator, str]:
        """Returns a reduction's accumulator, and the dtype of its total."""
        op, dtype, _ = self.kernel.values[at]
        position, self.accumulators = self.accumulators, self.accumulators + 1
        wide = scalars.accumulator_dtype(op, dtype)
        if wide == "float64" != dtype and self.dialect.pair_functions:
            self.functions["pair"] = self.dialect.pair_functions
            return Accumulator(f"r{at}", position, level, "kc_pair", "{0, 0}", "kc_pair_add", False), "float32"
        combine = self._function(REDUCTIONS[op], (wide, wide), wide)
        compensated = op == "sum" and dtype == "float64"
        if compensated:
            self.functions["compensation"] = _COMPENSATION
        identity = scalars.identity(op, wide)
        return Accumulator(f"r{at}", position, level, C_TYPES[wide], identity, combine, compensated), wide

    def _running_total(self, at: int) -> Accumulator:
        """Returns a scan's accumulator, which is rounded at each step as NumPy's is."""
        op, dtype, _ = self.kernel.values[at]
        # Adding to -0.0 changes no first element, not even the sign of a zero.
        first = "-0.0f" if op == "cumsum" and TYPES[dtype].kind == "f" else scalars.identity(SCANS[op], dtype)
        combine = self._function(REDUCTIONS[SCANS[op]], (dtype, dtype), dtype)
        return Accumulator(f"r{at}", 0, 1, C_TYPES[dtype], first, combine, False)

    def _to_spill(self, terms: list[int]) -> list[Store]:
        """Chooses the costly values of this pass to spill, as pairs of an array and a value.

        The array is one that the kernel only writes, and whose result needs that value.
        """
        kernel, pairs = self.kernel, dict[int, int]()
        costly = {at for at in self._needed(terms) if kernel.values[at].op in COSTLY} - self.spilled.keys()
        taken = {value.operands[0] for value in kernel.values if value.op == "load"} | set(self.spilled.values())
        for array, result in kernel.stores if costly else ():
            dtype, loops = kernel.arrays[array]
            if array not in taken and len(loops) == kernel.rank:
                shared = costly.intersection(self._needed([result])) - pairs.keys()
                if fitting := [at for at in shared if kernel.values[at].dtype == dtype]:
                    pairs[max(fitting)] = array
        return [(array, value) for value, array in pairs.items()]

    def _needed(self, wanted: list[int]) -> list[int]:
        return needed(self.kernel, wanted, self.known, self.kept)

    def _compute(self, values: list[int], stores: list[Store], level: int = 0) -> Pass:
        kernel, body = self.kernel, Pass([], [], [], level)
        for at in self._needed([*values, *[value for _, value in stores]]):
            op, dtype, operands = kernel.values[at]
            if op in SCATTERS:
                continue
            if at not in self.definitions:
                self.definitions[at] = f"const {C_TYPES[dtype]} v{at} = {self.kept.get(at) or self._expression(at)};"
            body.lines.append(self.definitions[at])
            if at in self.spilled or (op == "load" and at not in self.kept):
                body.reads.append(self.spilled[at] if at in self.spilled else operands[0])
        for array, at in stores:
            if array == kernel.scattered:
                body.lines.append(self._scatter(kernel.values[at]))
                continue
            stored = scalars.stored(kernel.arrays[array].dtype, f"v{at}")
            body.lines.append(f"{self.dialect.element(kernel, array, written=True)} = {stored};")
            body.writes.append(array)
        return body

    def _expression(self, at: int) -> str:
        op, dtype, operands = value = self.kernel.values[at]
        if op == "load":
            return scalars.loaded(dtype, self.dialect.element(self.kernel, operands[0], written=False))
        if op == "number":
            return f"c{operands[0]}"
        if op == "position":
            return self.dialect.position(self.kernel, operands[0]) if operands else "0"
        if op == "gather":
            return scalars.loaded(dtype, self._indexed_element(value))
        if op in SCANS:
            running = self._running_total(at)
            total = running.total(self.dialect.lane)
            return f"{total} = " + scalars.rounded(dtype, f"{running.combine}({total}, v{operands[0]})")
        dtypes = tuple(map(self.dtypes.__getitem__, operands))
        if op == "cast":
            return scalars.cast(dtypes[0], dtype, f"v{operands[0]}")
        arguments = ", ".join(map("v{}".format, operands))
        return scalars.rounded(dtype, f"{self._function(op, dtypes, dtype)}({arguments})")

    def _indexed_element(self, value: Value) -> str:
        self.functions["indexing"] = _INDEXING
        array = value.operands[0]
        offsets = [f"kc_nearest(v{at}, m{array}_{axis}) * t{array}_{axis}" for axis, at in enumerate(value.indices)]
        return self.dialect.indexed_element(self.kernel, array, offsets)

    def _scatter(self, value: Value) -> str:
        (array, term, *_), element = value.operands, self._indexed_element(value)
        if op := SCATTERS[value.op]:
            kind = op, value.dtype, self.dtypes[term]
            function, definitions = scalars.update_function(*kind, self.dialect.math)
            statement, more = self.dialect.update(element, f"v{term}", function, kind)
            self.functions |= definitions | more
        else:
            statement = f"{element} = {scalars.stored(value.dtype, f'v{term}')};"
        inside = " && ".join([f"kc_inside(v{at}, m{array}_{axis})" for axis, at in enumerate(value.indices)])
        return f"if ({inside}) {statement}"

    def _function(self, op: str, operand_dtypes: tuple[str, ...], dtype: str) -> str:
        name, definitions = scalars.function(op, operand_dtypes, dtype, self.dialect.math)
        self.functions |= definitions
        return name
