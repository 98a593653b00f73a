"""What `prewarm` and the processes of its command tell each other about a stand-in for the GPU.

A rehearsal is a run on the stand-in GPU: everything compiles, and nothing is computed.
"""

import os
from contextlib import suppress
from enum import StrEnum
from functools import cache

# For the script to read: the card or the architecture that `prewarm` is running it for.
PUBLIC_VARIABLE = "KERNELCACHE_REHEARSAL"
# For the command of a plan's cell to read: its target, such as sm_90.
CELL_VARIABLE = "KERNELCACHE_TARGET"
# Set by `prewarm` for its command: the target that stands for a GPU, such as sm_90.
TARGET_VARIABLE = "_KERNELCACHE_PREWARM_TARGET"
# A scratch folder that the command's processes share. The stand-in's C code reads this variable too.
FOLDER_VARIABLE = "_KERNELCACHE_STAND_IN_FOLDER"
# The card's name, from when a process has loaded the stand-in GPU. Its children inherit that.
CARD_VARIABLE = "_KERNELCACHE_REHEARSED_CARD"
# Set for a second run of a command that has asked whether to pad a matrix product. The answer is then yes.
PADDING_VARIABLE = "_KERNELCACHE_REHEARSAL_PADS"
# Set for a plan's cell whose graphs may hit. Any other rehearsal compiles them again, to learn their kernels.
GRAPH_HITS_VARIABLE = "_KERNELCACHE_REHEARSAL_TAKES_GRAPHS"
# The folder's files: a line for each note, and a count of the work that has been skipped.
NOTES, ACTIVITY = "notes", "activity"


class Note(StrEnum):
    """The first word of a line of notes. Its comment says what the rest is."""

    # The command asked Triton's stand-in driver for its target.
    TRITON_DRIVER = "driver"
    # The number of multiprocessors that it read from that driver, which is a guess.
    MULTIPROCESSORS = "multiprocessors"
    # It took the architecture to compile for from `prewarm`.
    TARGET = "target"
    # It loaded the stand-in GPU.
    STAND_IN = "stand-in"
    # Why a CUDA build of torch ran without the stand-in GPU.
    NO_STAND_IN = "no-stand-in"
    # A call that the stand-in GPU lacks.
    LACKING = "lacking"
    # Something that a real GPU will have to time.
    TUNING = "tuning"
    # It asked whether to pad a matrix product.
    PADDING = "padding"
    # A library that no stand-in can carry.
    IMPORTED = "imported"


def card() -> str:
    """Names the card that this process is rehearsing for, or returns "" if it is not in a rehearsal."""
    return os.environ.get(CARD_VARIABLE, "")


def refuses_graphs() -> bool:
    """Whether this process is in a rehearsal that must compile every graph, even one that is cached."""
    return bool(card()) and GRAPH_HITS_VARIABLE not in os.environ


def folder_for(name: str) -> str:
    """Returns the path of a folder that goes when the rehearsal ends."""
    return os.path.join(os.environ[FOLDER_VARIABLE], name)


@cache
def note(kind: Note, text: str = "") -> None:
    """Tells `prewarm` something, once. Outside its command this does nothing."""
    with suppress(KeyError, OSError), open(folder_for(NOTES), "a", encoding="utf-8", errors="replace") as file:
        file.write(f"{kind} {' '.join(text.split())}\n")


def notes_in(folder: str) -> dict[str, list[str]]:
    """Returns the texts of each kind of note, in order and with no repeats."""
    notes: dict[str, list[str]] = {}
    with suppress(FileNotFoundError), open(os.path.join(folder, NOTES), encoding="utf-8", errors="replace") as file:
        for line in sorted(set(file.read().splitlines())):
            kind, _, text = line.partition(" ")
            notes.setdefault(kind, []).append(text)
    return notes
