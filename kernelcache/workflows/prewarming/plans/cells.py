"""What the driver of a plan and the process of a cell tell each other."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import NamedTuple, TypeVar

import msgspec

from kernelcache.workflows.prewarming.gpus import Gpu

T = TypeVar("T")

# Nothing had to be compiled; something was; a check has found something missing; and it has no result to rely on.
WARM, BUILT, COLD, FAILED = "warm", "built", "cold", "failed"


class Cell(NamedTuple):
    """One job of a plan, for one target."""

    job: str
    gpu: Gpu
    command: tuple[str, ...]
    env: dict[str, str]
    # How many GPUs the command finds. They are stand-ins, unless it asks for `real_gpu`.
    gpus: int
    real_gpu: bool
    time_limit: float | None
    # Whether a check puts up with compiles that bypass the cache.
    may_bypass: bool

    @property
    def title(self) -> str:
        """What to call it in a message."""
        return f"{self.job} for {self.gpu.name}"


class Order(NamedTuple):
    """All that a machine needs to run a cell. It holds secrets, so it is never shown."""

    cell: Cell
    # Where the command runs.
    folder: str
    # They carry the driver's settings. None removes a variable.
    variables: dict[str, str | None]
    is_a_check: bool = False
    # The bundle that a check judges alone, or that a build leaves its entries in.
    bundle: str = ""
    # The record of the revocations that the driver goes by, in base64.
    revocations: str = ""
    # What holds signed entries, if anything does. The cell's machine must then have a key.
    signed_place: str = ""

    def __repr__(self) -> str:
        return f"Order({self.cell.title!r})"


@dataclass
class Outcome:
    """What became of a cell."""

    state: str
    # Why it is cold or has failed.
    cause: str = ""
    compiled: int = 0
    seconds: float = 0.0
    host: str = ""
    # A line for each kernel that a node will still compile.
    left_out: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # If it has failed: the end of what its command printed.
    output: str = ""
    # Of the entries that it has built, or found built.
    ids: Sequence[str] = ()

    @property
    def is_sound(self) -> bool:
        """Whether it is neither cold nor failed."""
        return self.state in (WARM, BUILT)


def encoded(message: Order | Outcome) -> bytes:
    """Writes a message as JSON. msgspec's own would refuse a path or an error that is not UTF-8."""
    return json.dumps(message, default=asdict).encode()


def decoded(data: bytes, kind: type[T]) -> T:
    """Reads what `encoded` has written. Raises ValueError."""
    return msgspec.convert(json.loads(data), kind)
