"""Which compiles of a run were parts of others, as a kernel's is of its graph's."""

from typing import Any

# A process, and the number of one of its compiles.
Compile = tuple[int, int]


class Nesting:
    """Follows the starts and the ends of compiles, in the journal's order."""

    def __init__(self) -> None:
        # The compiles that are under way and have parts, each with the origins of those.
        self._wholes: dict[Compile, list[str]] = {}
        self._whole_of: dict[Compile, Compile] = {}
        self._ids: dict[Compile, str] = {}

    def start(self, which: Compile, line: dict[str, Any]) -> None:
        """Takes in a compile's start. A part may be compiled by a worker, which is a child or a grandchild."""
        self._ids[which] = line["id"]
        if line.get("includes"):
            self._wholes[which] = line["includes"]
            return
        family = (which[0], *line.get("ancestors", ()))
        for whole, origins in self._wholes.items():
            if whole[0] in family and line["origin"] in origins:
                self._whole_of[which] = whole

    def end(self, which: Compile, entry_id: str) -> None:
        """Takes in a compile's end, which may give it another id than it was asked for by."""
        self._wholes.pop(which, None)
        if which in self._ids:
            self._ids[which] = entry_id

    def wholes(self) -> dict[str, str]:
        """Returns, by the id of each part, that of its whole."""
        return {self._ids[part]: self._ids[whole] for part, whole in self._whole_of.items()}
