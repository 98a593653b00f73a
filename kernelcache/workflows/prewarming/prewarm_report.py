"""Report: what a prewarm did."""

from collections import Counter
from dataclasses import dataclass, field

from kernelcache.support.masking import masked


@dataclass
class Report:
    """What a prewarm did. Each count is of one kernel for one target."""

    compiled: int = 0
    cached: int = 0
    # Entries that were not built again, and fit a target as they are.
    carried: int = 0
    # The name, the target and the cause.
    failed: list[tuple[str, str, str]] = field(default_factory=list)
    left_out: list[tuple[str, str, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # The bundle that was written.
    output: str | None = None

    def __str__(self) -> str:
        lines = [
            masked(f"{heading}: {name}{f' ({count} variants)' if count > 1 else ''} for {target}: {cause}")
            for heading, listed in (("Failed", self.failed), ("Left out", self.left_out))
            for (name, target, cause), count in Counter(listed).items()
        ]
        counts = (self.compiled, self.cached, self.carried, len(self.left_out), len(self.failed))
        summary = "{:,} compiled, {:,} already cached, {:,} carried over, {:,} left out, {:,} failed.".format(*counts)
        return "\n".join([*lines, *self.warnings, summary + (f" Wrote {self.output}." if self.output else "")])
