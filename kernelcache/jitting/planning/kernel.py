"""Kernel: a fused group with every size, stride, number and name taken out. It is a traced kernel's recipe."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from kernelcache.jitting.tracing.dtypes import TYPES
from kernelcache.jitting.tracing.ops import OPS, REDUCTIONS, SCANS, SCATTERS

_DTYPES = frozenset(TYPES)
_LEAVES = frozenset({"load", "number", "position"})
INDEXING = frozenset({"gather", *SCATTERS})
_OPS = frozenset({"cast", *_LEAVES, *INDEXING, *OPS, *REDUCTIONS, *SCANS})


class Array(NamedTuple):
    """An array parameter of a kernel."""

    dtype: str
    # The loops along which it varies, in rising order.
    loops: tuple[int, ...]


class Value(NamedTuple):
    """One op in a kernel's body.

    The operands are the positions of earlier values, but for these:

        load, number    the position of an array, or of a number
        position        the loop whose index it is; with none, it is 0
        gather          an array, then the values that index it
        a scatter       an array, the value to write, then the values that index the array; it is stored in that array
    """

    op: str
    dtype: str
    operands: tuple[int, ...]

    @property
    def inputs(self) -> tuple[int, ...]:
        """The earlier values that it is computed from."""
        if self.op in _LEAVES:
            return ()
        return self.operands[1:] if self.op in INDEXING else self.operands

    @property
    def indices(self) -> tuple[int, ...]:
        """The values that index the array of a gather or a scatter."""
        return self.operands[1 if self.op == "gather" else 2 :]


class Kernel(NamedTuple):
    """A loop nest, the values that it computes and where it stores them. Equal kernels share one binary."""

    # At least 1. The reduced loops are the last ones.
    rank: int
    reduced: int
    # Neighbours in memory belong to different results, as in a sum over axis 0.
    by_columns: bool
    arrays: tuple[Array, ...]
    numbers: tuple[str, ...]
    values: tuple[Value, ...]
    # Pairs of an array and the value that it receives.
    stores: tuple[tuple[int, int], ...]

    @property
    def row_rank(self) -> int:
        """How many loops pick a row. Without a reduction, a row is the last loop."""
        return self.rank - max(self.reduced, 1)

    @property
    def fast_loop(self) -> int:
        """The loop that runs along memory when the arrays are contiguous."""
        return self.row_rank - 1 if self.by_columns else self.rank - 1

    @property
    def in_order(self) -> bool:
        """Whether a row must be reduced in order, by one lane.

        A running total must be. So must a product of floats: in another order it can overflow where NumPy's does not.
        """
        return any(op in SCANS or (op == "prod" and TYPES[dtype].kind == "f") for op, dtype, _ in self.values)

    @property
    def tables(self) -> dict[int, int]:
        """For each array that a gather or a scatter indexes, in order, how many of its axes are indexed."""
        return dict(sorted([(value.operands[0], len(value.indices)) for value in self.values if value.op in INDEXING]))

    @property
    def indexes_by_array(self) -> bool:
        """Whether an index of a gather or a scatter comes from an array, and not from numbers and positions alone."""
        from_array: list[bool] = []
        for value in self.values:
            if value.op in INDEXING and any(from_array[at] for at in value.indices):
                return True
            from_array.append(value.op in ("load", "gather") or any(from_array[at] for at in value.inputs))
        return False

    @property
    def scattered(self) -> int | None:
        """The array that it writes at indices, if any. A scatter is a kernel's last value."""
        last = self.values[-1]
        return last.operands[0] if last.op in SCATTERS else None

    @property
    def counted_loops(self) -> list[int]:
        """The loops whose indices are used as values, in order."""
        return sorted([loop for value in self.values if value.op == "position" for loop in value.operands])

    @property
    def ops(self) -> tuple[str, ...]:
        """The names of its ops other than `load` and `number`, or "copy" if there are none."""
        return tuple(value.op for value in self.values if value.op not in ("load", "number")) or ("copy",)

    def spans_row(self, array: int) -> bool:
        """Whether the array at this position is read or written at other places along a row."""
        return array == self.scattered or max(self.arrays[array].loops, default=-1) >= self.row_rank

    def signature(self) -> dict[str, str]:
        """The whole kernel as named parts that a person can read and compare."""
        names, lines = list[str](), list[str]()
        for op, dtype, operands in self.values:
            if op in ("load", "number"):
                names.append(f"{'a' if op == 'load' else 'n'}{operands[0]}")
                continue
            if op == "position":
                names.append(_loop_names(operands) or "0")
                continue
            if op in INDEXING:
                listed = ", ".join([f"a{operands[0]}", *map(names.__getitem__, operands[1:])])
            else:
                listed = ", ".join(map(names.__getitem__, operands))
            names.append(name := f"v{len(lines)}")
            lines.append(f"{name} = {op}({listed}, {dtype})" if op == "cast" else f"{name} = {op}({listed})")
        lines += [f"a{array} = {names[value]}" for array, value in self.stores]
        loops = _loop_names(range(self.rank))
        if self.reduced:
            how = "columns" if self.by_columns else "rows"
            loops += f"; reduce {_loop_names(range(self.row_rank, self.rank))} by {how}"
        return {
            **{f"array {at}": f"{array.dtype}[{_loop_names(array.loops)}]" for at, array in enumerate(self.arrays)},
            "numbers": ", ".join(self.numbers),
            "loops": loops,
            "graph": "\n".join(lines),
        }

    def passes(self) -> list[int]:
        """For each value, how many passes over its row must come before it."""
        if not self.reduced:
            return [0] * len(self.values)
        needed: list[int] = []
        for value in self.values:
            before = max(map(needed.__getitem__, value.inputs), default=0)
            needed.append(before + 1 if value.op in REDUCTIONS else before)
        return needed


def from_recipe(data: Mapping[str, Any]) -> Kernel:
    """Rebuilds a Kernel from its `_asdict()`. Only known words and small integers get through to generated source."""
    return Kernel(
        _small(data["rank"]),
        _small(data["reduced"]),
        bool(data["by_columns"]),
        tuple(Array(_known(dtype, _DTYPES), tuple(map(_small, loops))) for dtype, loops in data["arrays"]),
        tuple(_known(dtype, _DTYPES) for dtype in data["numbers"]),
        tuple(
            Value(_known(op, _OPS), _known(dtype, _DTYPES), tuple(map(_small, operands)))
            for op, dtype, operands in data["values"]
        ),
        tuple((_small(array), _small(value)) for array, value in data["stores"]),
    )


def _known(word: str, words: frozenset[str]) -> str:
    if word not in words:
        raise ValueError(f"{word!r:.40} is not an op or a dtype")
    return word


def _small(number: int) -> int:
    if type(number) is not int or not 0 <= number < 4096:
        raise ValueError(f"{number!r:.40} is not a position in a kernel")
    return number


def _loop_names(loops: range | tuple[int, ...]) -> str:
    return ", ".join([f"i{loop}" for loop in loops])
