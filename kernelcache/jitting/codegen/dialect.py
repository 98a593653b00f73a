"""What the renderer asks of C and of CUDA, and the pieces of source that both are built from.

In the source, pN is an array, nN a loop's size, iN its index, sN_M a stride, cN a number, vN a value and
rN a reduction's accumulator. An axis that is indexed has the size mN_M and the stride tN_M.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from kernelcache.jitting.planning.kernel import Kernel

# Appended to a kernel's symbol for the variant in which the fast loop has stride 1 in every array.
DENSE = "_dense"


class Accumulator(NamedTuple):
    """The variable in which each lane keeps its running result of one reduction."""

    name: str
    # Among the kernel's reductions.
    position: int
    # The pass that gathers it, counting from 1.
    level: int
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
    # The arrays whose current element the lines read, and those whose current element they write.
    reads: list[int]
    writes: list[int]
    # Counting from 1.
    level: int


class Dialect(Protocol):
    """The parts of a kernel's source that differ between C and CUDA."""

    prelude: str
    half_functions: str
    body_heading: str
    entry_point: str
    # Appended to the names of its body and of its entry points.
    suffix: str
    # The subscript of this lane's accumulator, within a pass.
    lane: str
    # Whether storing a costly value and loading it again is quicker than computing it again.
    spills_values: bool
    # If it keeps values in registers from pass to pass: the subscript of this element's place among those.
    held_at: str
    # If float64 may be slow: the source of `kc_pair`, in which narrower floats are then summed.
    pair_functions: str

    def variants(self, kernel: Kernel) -> list["Dialect"]:
        """Returns the dialects in which a kernel's source has a body, this one first."""

    def math(self, name: str) -> tuple[str, dict[str, str]]:
        """Returns what to call for a function of the C math library, and the definitions that this needs."""

    def body_name(self, kernel: Kernel, *, dense: bool) -> str:
        """Returns the name by which the dense or the general variant calls the kernel's body."""

    def caller(self, kernel: Kernel, symbol: str) -> list[str]:
        """Returns the lines that follow the variants."""

    def element(self, kernel: Kernel, array: int, *, written: bool) -> str:
        """Returns the expression of an array's current element, to be read or written."""

    def indexed_element(self, kernel: Kernel, array: int, offsets: list[str]) -> str:
        """Returns the expression of the element that lies these offsets away from the current one."""

    def position(self, kernel: Kernel, loop: int) -> str:
        """Returns the expression of the current element's position along a loop."""

    def update(self, element: str, term: str, function: str, kind: tuple[str, str, str]) -> tuple[str, dict[str, str]]:
        """Returns the statement that sets an element to `function(element, term)`, and the definitions that it needs.

        Other iterations may update the same element. `kind` is the op, the element's dtype and the term's.
        """

    def extra_parameters(self, kernel: Kernel) -> list[str]:
        """Returns the names of the 64-bit integers that follow the kernel's own parameters."""

    def rows(self, kernel: Kernel, body: list[str]) -> list[str]:
        """Runs `body` for each row, with the row loops' indices set."""

    def each_element(self, kernel: Kernel, body: Pass, *, gathers: bool) -> list[str]:
        """Runs one pass over the row, with the other loops' indices set. `gathers` marks one that has accumulators."""

    def declare(self, kernel: Kernel, accumulator: Accumulator) -> list[str]:
        """Returns the lines that declare and initialize an accumulator."""

    def finish(self, kernel: Kernel, accumulator: Accumulator) -> tuple[list[str], str]:
        """Returns the lines that combine the lanes, and the expression of the result."""

    def once_per_row(self, kernel: Kernel, body: list[str]) -> list[str]:
        """Runs `body` once for each row, not once for each lane."""

    def rows_share_a_scope(self, kernel: Kernel) -> bool:
        """True if `rows` takes several rows at a time, so that a row's values must be set where they are used."""


def block(opening: str, body: Iterable[str]) -> list[str]:
    """Returns `opening { body }`, indented.

    It is one item of several lines, so that nesting does not go over each line again.
    """
    return ["\n".join([opening + " {", *body]).replace("\n", "\n  ") + "\n}"]


def subscripted(kernel: Kernel, array: int, offsets: Sequence[str] = ()) -> str:
    """Returns the expression of an array's element at the current loop indices, plus any offsets."""
    terms = [f"i{loop} * s{array}_{loop}" for loop in kernel.arrays[array].loops]
    return f"p{array}[{' + '.join([*terms, *offsets]) or 0}]"


def loop_nest(loops: range, body: list[str]) -> list[str]:
    """Wraps `body` in a `for` for each of these loops, the first outermost."""
    for loop in reversed(loops):
        body = block(f"for (long long i{loop} = 0; i{loop} < n{loop}; i{loop}++)", body)
    return body
