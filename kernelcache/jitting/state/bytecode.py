"""A function's instructions, in words that are the same in every version of Python."""

import dis
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile
from types import CodeType
from typing import Any, NamedTuple

_KINDS = {
    "local": ("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW"),
    "cell": ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"),
    "global": ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"),
    "attribute": ("LOAD_ATTR", "LOAD_METHOD"),
    "inherited": ("LOAD_SUPER_ATTR",),
    "imported": ("IMPORT_FROM",),
    "match": ("MATCH_CLASS",),
    "set local": ("STORE_FAST",),
    "set attribute": ("STORE_ATTR",),
    "delete attribute": ("DELETE_ATTR",),
    "set global": ("STORE_GLOBAL",),
    "set cell": ("STORE_DEREF",),
    "constant": ("LOAD_CONST", "LOAD_SMALL_INT"),
    "item": ("BINARY_SUBSCR", "[]"),
    "set item": ("STORE_SUBSCR",),
    "contains": ("CONTAINS_OP",),
    "is": ("IS_OP",),
    "compare": ("COMPARE_OP",),
    "extend": ("+=",),
    "call": ("CALL", "CALL_KW"),
    # After these, the depth of the stack no longer says where a value is.
    "shuffle": ("COPY", "SWAP", *[dis.opname[jump] for jump in dis.hasjrel]),
}
_KIND_OF = {name: kind for kind, names in _KINDS.items() for name in names}
# Python joins two instructions into one of these.
_PAIRS = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", 1),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", 1),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", -1),
}
_WATCHED = frozenset(
    {"local", "cell", "global", "attribute", "inherited", "imported", "match", "is"}
    | {"set attribute", "delete attribute", "set global", "set cell", "call"}
)


class Instruction(NamedTuple):
    """One instruction."""

    # A key of _KINDS, or else Python's own name for it.
    kind: str
    # The name that it loads or sets, its constant, or its number of arguments.
    argument: Any
    # How many more values the stack has afterwards.
    effect: int
    # Whether a jump leads here, so that the instruction before need not have run.
    is_target: bool


class Arguments(NamedTuple):
    """Where a call is, as positions in a listing."""

    # The last instruction of each argument.
    ends: list[int]
    # The instruction that leaves the result.
    result: int


class Listing:
    """The instructions of one code object."""

    def __init__(self, code: CodeType) -> None:
        self.instructions: list[Instruction] = []
        # By the offset that a frame reports: the positions of the loads and stores that happen there.
        self.watched: dict[int, list[int]] = {}
        for offset, instruction in _decoded(code):
            if instruction.kind in _WATCHED:
                self.watched.setdefault(offset, []).append(len(self.instructions))
            self.instructions.append(instruction)

    def follower(self, at: int) -> Instruction:
        """Returns the instruction after this one."""
        return self.instructions[min(at + 1, len(self.instructions) - 1)]

    def discards_result(self, offset: int) -> bool:
        """Whether the call that a frame reports at this offset is a statement, whose result nothing uses."""
        earlier = [each for each in self.watched if each <= offset]
        at = self.watched[max(earlier)][-1] if earlier else 0
        return self.instructions[at].kind == "call" and self.follower(at).kind == "POP_TOP"

    def consumer(self, at: int) -> tuple[str, int]:
        """Returns the kind of instruction that takes the value loaded here, and how many values lie above it then.

        The kind is "shuffle" if that cannot be told.
        """
        above = 0
        for position in range(at + 1, len(self.instructions)):
            kind, _, effect, _ = self.instructions[position]
            if kind == "shuffle" or above + effect <= 0:
                return kind, above
            above += effect
        return "shuffle", 0

    def compared_with(self, at: int) -> list[Any]:
        """Returns the names and constants that the value left here is compared with, if that is what takes it."""
        if self.consumer(at)[0] not in ("is", "compare", "contains"):
            return []
        operands = takewhile(lambda each: each.kind not in ("is", "compare", "contains"), self.instructions[at + 1 :])
        return [each.argument for each in operands]

    def arguments(self, at: int) -> Arguments | None:
        """Finds the arguments of the function that is loaded here. Returns None unless it is plainly called."""
        ends: dict[int, int] = {}
        depth, first = 0, at + 1 + (self.follower(at).kind == "PUSH_NULL")
        for position in range(first, len(self.instructions)):
            kind, count, effect, _ = self.instructions[position]
            # From Python 3.13, the names of keywords are one more value on the stack.
            if kind == "call" and depth <= count + 1:
                return Arguments([ends[each] for each in range(1, count + 1)], position) if depth >= count else None
            depth += effect
            if kind == "shuffle" or depth < 1:
                break
            ends[depth] = position
        return None


@lru_cache(1024)
def listing_of(code: CodeType) -> Listing:
    """Returns a code object's listing."""
    return Listing(code)


def _decoded(code: CodeType) -> Iterator[tuple[int, Instruction]]:
    """Yields each instruction with the offset at which it can be watched. Pairs are split and prefixes dropped."""
    prefix: dis.Instruction | None = None
    for each in dis.get_instructions(code):
        name, start = each.argrepr if each.opname == "BINARY_OP" else each.opname, prefix or each
        prefix = start if name == "EXTENDED_ARG" else None
        if name in _PAIRS:
            first, effect = _PAIRS[name]
            yield start.offset, Instruction(_KIND_OF.get(first, first), each.argval[0], effect, start.is_jump_target)
            # What the first half stores shows only at the next instruction.
            yield start.offset if effect > 0 else each.offset + 2, Instruction("local", each.argval[1], 1, False)
        elif name not in ("EXTENDED_ARG", "PRECALL", "KW_NAMES"):
            # Python 3.11 counts a call's arguments as taken by PRECALL.
            effect = -1 - each.argval if name == "CALL" else dis.stack_effect(each.opcode, each.arg)
            yield start.offset, Instruction(_KIND_OF.get(name, name), each.argval, effect, start.is_jump_target)
