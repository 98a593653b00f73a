"""Groups tasks into kernels.

A group moves down to join a later one when nothing between them depends on it, and when every element
that one of them writes is touched by the other in the same iteration only. Loops are matched through
the arrays that the two share and never by their sizes, so the groups are the same at every batch size.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from kernelcache.jitting.planning.lowering import Access, Task
from kernelcache.jitting.planning.memory import first_loops
from kernelcache.jitting.tracing.ops import COSTLY, SCANS, SCATTERS

# Bounds a kernel's compile time.
MAX_TASKS = 256
# CUDA allows 4 kB of parameters. This leaves room for the loop sizes in 512 words of 8 bytes.
MAX_WORDS = 440
# A softmax or a layernorm is whole after one eager round. The bound keeps planning linear.
_EAGER_ROUNDS = 4


class Use:
    """How a group touches one storage."""

    __slots__ = ("accesses", "count", "written")

    def __init__(self, accesses: tuple[Access, ...], count: int, written: bool) -> None:
        self.accesses = accesses
        self.count = count
        self.written = written

    def renamed(self, loops: list[int]) -> "Use":
        """Returns this use with each loop `i` renumbered to `loops[i]`."""
        accesses = tuple([Access(frame, tuple([loops[loop] for loop in own])) for frame, own in self.accesses])
        return Use(accesses, self.count, self.written)

    def merged(self, other: "Use") -> "Use":
        """Returns this use combined with another of the same storage."""
        accesses = self.accesses
        if other.accesses != accesses:
            accesses += tuple([access for access in other.accesses if access not in accesses])
        return Use(accesses, self.count + other.count, self.written or other.written)


class Member:
    """A task within its group."""

    __slots__ = ("group", "loops", "order", "successors", "task")

    def __init__(self, order: int, task: Task) -> None:
        self.order = order
        self.task = task
        # For each of the task's loops, the group's loop.
        self.loops = first_loops(len(task.sizes))
        self.successors: list[Member]
        self.group: Group


class Group:
    """Tasks that run as one kernel, over one loop nest. A matrix product or a check is alone in its group."""

    __slots__ = (
        "by_rows",
        "is_closed",
        "is_kernel",
        "members",
        "numbers",
        "position",
        "reduced",
        "sizes",
        "totals",
        "uses",
        "words",
    )

    def __init__(self, member: Member, totals: Counter[int]) -> None:
        task = member.task
        member.group = self
        self.members = [member]
        self.position = member.order
        self.sizes = list(task.sizes)
        self.reduced = frozenset(task.reduced)
        self.by_rows = task.by_rows
        # How often the whole plan touches each storage.
        self.totals = totals
        # A result that needs no memory is left out, as no other group can touch it.
        uses: dict[int, Use] = {}
        self.uses = uses
        for access in (*task.read_accesses, task.write):
            use, storage = Use((access,), 1, False), access.frame.buffer.storage
            uses[storage] = uses[storage].merged(use) if storage in uses else use
        uses[task.write.frame.buffer.storage].written = True
        self.numbers = len(task.reads) - len(task.read_accesses)
        # At least its kernel's parameters. They are counted only when this nears the limit.
        self.words = (len(task.reads) + 1) * (len(task.sizes) + 3)
        self.is_kernel = not task.views
        # A scatter or a scan must run once and in order, so its kernel has no reduction and nothing after it.
        self.is_closed = task.op in SCATTERS or task.op in SCANS

    def in_memory(self, use: Use, more: int = 0) -> bool:
        """Whether a storage needs memory, which a result used only within the group does not.

        `more` counts the accesses of a group that is about to join this one.
        """
        buffer = use.accesses[0].frame.buffer
        return not use.written or buffer.escapes or use.count + more < self.totals[buffer.storage]

    def words_for(self, uses: dict[int, Use]) -> int:
        """Counts the kernel parameters that these uses need: a pointer and strides for each array in memory."""
        accesses = [access for use in uses.values() if self.in_memory(use) for access in use.accesses]
        return sum([1 + len(loops) + len(frame.indexed_axes) for frame, loops in accesses])


def fuse(tasks: list[Task]) -> list[Group]:
    """Fuses tasks into groups, and returns those in the order in which they run."""
    members = [Member(order, task) for order, task in enumerate(tasks)]
    _link(members)
    totals = Counter([access.frame.buffer.storage for task in tasks for access in (*task.read_accesses, task.write)])
    # Most groups join another at once. Made one at a time, they are freed before the garbage collector scans them.
    groups = _sink((Group(member, totals) for member in reversed(members)), eagerly=False)
    for _ in range(_EAGER_ROUNDS):
        count = len(groups)
        if count > 1:
            groups = _sink(reversed(groups), eagerly=True)
        if len(groups) == count:
            break
    return groups


def _link(members: list[Member]) -> None:
    """Fills in each task's successors: the later tasks that read what it wrote, or write what it touched."""
    # Going backwards: for each storage, the next task that writes it, and those that read it until then.
    writers: dict[int, Member] = {}
    readers: dict[int, list[Member]] = {}
    for member in reversed(members):
        written = member.task.write.frame.buffer.storage
        successors = member.successors = readers.pop(written, [])
        if written in writers:
            successors.append(writers[written])
        for access in member.task.read_accesses:
            storage = access.frame.buffer.storage
            if storage in writers:
                successors.append(writers[storage])
            readers.setdefault(storage, []).append(member)
        writers[written] = member


def _sink(last_first: Iterable[Group], eagerly: bool) -> list[Group]:
    """Runs one round of fusion, in which each group joins a later one if it can.

    Unless `eagerly`, it skips two moves that could part a result from the loop that made it: recomputing a small array
    inside a larger loop, and joining a group that only reads the same array.
    """
    placed: dict[int, Group] = {}
    next_reader: dict[int, int] = {}
    for group in last_first:
        later = [
            each.group.position for member in group.members for each in member.successors if each.group is not group
        ]
        candidates = [min(later)] if later else []
        if storages := list(group.uses) if eagerly and group.members[0].task.op != "check" else []:
            siblings = {next_reader[storage] for storage in storages if storage in next_reader}
            candidates += sorted([position for position in siblings if not later or position < candidates[0]])
        for position in candidates:
            if joined := _join(group, placed[position], eagerly):
                group = joined
                break
        placed[group.position] = group
        for storage in storages:
            next_reader[storage] = min(group.position, next_reader.get(storage, group.position))
    return [placed[position] for position in sorted(placed)]


def _join(early: Group, late: Group, eagerly: bool) -> Group | None:
    if not (early.is_kernel and late.is_kernel) or len(early.members) + len(late.members) > MAX_TASKS:
        return None
    if early.is_closed or (late.is_closed and (early.reduced or len(early.sizes) > len(late.sizes))):
        return None
    if len(early.sizes) < len(late.sizes) and not eagerly:
        return None
    # Renaming the loops of the smaller group keeps the total work near linear.
    small, large = (early, late) if len(early.members) <= len(late.members) else (late, early)
    shared = [(use, large.uses[storage]) for storage, use in small.uses.items() if storage in large.uses]
    matched = _match_loops(shared, len(small.sizes))
    if matched is None or len(matched) < min(len(small.sizes), len(large.sizes)):
        return None
    rank = len(large.sizes)
    if len(matched) == len(small.sizes):
        renamed = list(map(matched.__getitem__, range(len(matched))))
    else:
        fresh = iter(range(rank, len(small.sizes)))
        renamed = [matched[loop] if loop in matched else next(fresh) for loop in range(len(small.sizes))]
    if (early.reduced or len(small.sizes) != rank) and not _fits(early, late, {small: renamed, large: range(rank)}):
        return None
    moves = renamed != list(range(len(renamed)))
    joining = {}
    for storage, use in small.uses.items():
        use = use.renamed(renamed) if moves else use
        joining[storage] = large.uses[storage].merged(use) if storage in large.uses else use
    numbers, words = small.numbers + large.numbers, small.words + large.words
    if words > MAX_WORDS and (words := numbers + large.words_for(large.uses | joining)) > MAX_WORDS:
        return None
    for storage, use in joining.items():
        if large.in_memory(use):
            large.uses[storage] = use
        else:
            large.uses.pop(storage, None)
    for member in small.members:
        member.group = large
        if moves:
            member.loops = tuple([renamed[loop] for loop in member.loops])
    large.members += small.members
    if len(small.sizes) > rank:
        large.sizes += [size for loop, size in zip(renamed, small.sizes) if loop >= rank]
    if small.reduced:
        large.reduced, large.by_rows = frozenset(renamed[loop] for loop in small.reduced), small.by_rows
    large.position, large.is_closed, large.numbers, large.words = late.position, late.is_closed, numbers, words
    return large


def _match_loops(shared: list[tuple[Use, Use]], rank: int) -> dict[int, int] | None:
    """Pairs the loops of two groups. What either writes must pair up; what both only read may."""
    matched: dict[int, int] = {}
    for ours, theirs in shared:
        if (ours.written or theirs.written) and not (
            len(ours.accesses) == len(theirs.accesses) == 1 and _pair(matched, ours.accesses[0], theirs.accesses[0])
        ):
            return None
    for ours, theirs in shared if len(matched) < rank else ():
        for access in ours.accesses:
            any(_pair(matched, access, other) for other in theirs.accesses)
    return matched


def _pair(matched: dict[int, int], ours: Access, theirs: Access) -> bool:
    if ours.frame is not theirs.frame:
        return False
    for loop, other in zip(ours.loops, theirs.loops) if matched else ():
        if matched[loop] != other if loop in matched else other in matched.values():
            return False
    matched.update(zip(ours.loops, theirs.loops))
    return True


def _fits(early: Group, late: Group, loops: dict[Group, Sequence[int]]) -> bool:
    """Whether one loop nest can do both. `loops` gives each group's loops their numbers in that nest."""
    rank = max(len(early.sizes), len(late.sizes))
    reducing = [group for group in (early, late) if group.reduced]
    reductions = {(frozenset(loops[group][loop] for loop in group.reduced), group.by_rows) for group in reducing}
    if len(reductions) > 1 or any(len(group.sizes) < rank for group in reducing):
        return False
    reduced, by_rows = reductions.pop() if reductions else (frozenset[int](), True)
    for group, other in ((early, late), (late, early)):
        # A smaller array can be stored once per row, or else not at all: it is computed where it is used.
        per_row = bool(reduced) and len(group.sizes) == rank - len(reduced) and reduced.isdisjoint(loops[group])
        if len(group.sizes) < rank and not per_row:
            if group.sizes and any(member.task.op in COSTLY for member in group.members):
                return False
            for storage, use in group.uses.items():
                more = other.uses[storage].count if storage in other.uses else 0
                if use.written and group.in_memory(use, more):
                    return False
    if early.reduced and not by_rows and len(late.sizes) == rank:
        # Only a row is small enough to go over again once its reduction is known.
        return not any(
            use.written and len(use.accesses[0].loops) < rank and storage in late.uses
            for storage, use in early.uses.items()
        )
    return True
