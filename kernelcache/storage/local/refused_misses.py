"""The explanations of the latest misses that strict mode refused to compile. They have no entry for `why` to find."""

import os
from contextlib import suppress
from typing import Any

import msgpack

from kernelcache.entries.differences import Difference
from kernelcache.entries.envelope import MALFORMED
from kernelcache.entries.explain import Explanation, Removal
from kernelcache.entries.index_row import IndexRow
from kernelcache.settings.folder import Folder, remove_tree
from kernelcache.storage.local import memo_files
from kernelcache.support.masking import masked

_KEPT = 100


def note(folder: Folder, explanation: Explanation) -> None:
    """Keeps an explanation, if it can, and drops the oldest."""
    packed = msgpack.packb(explanation, default=dict, unicode_errors="backslashreplace")
    memo_files.write(folder, memo_files.MISSES, explanation.wanted.id, packed)
    with suppress(OSError):
        files = sorted(os.scandir(os.path.join(folder.root, memo_files.MISSES)), key=lambda file: -file.stat().st_mtime)
        for file in files[_KEPT:]:
            remove_tree(file.path)


def noted(folder: Folder) -> list[Explanation]:
    """Lists the explanations that are kept."""
    explanations = []
    with suppress(OSError):
        for name in os.listdir(os.path.join(folder.root, memo_files.MISSES)):
            with suppress(*MALFORMED):
                explanations.append(_unpacked(*msgpack.unpackb(memo_files.read(folder, memo_files.MISSES, name))))
    return explanations


def _unpacked(wanted: Any, nearest: Any, differences: Any, removal: Any, *others: Any) -> Explanation:
    return Explanation(
        IndexRow(*wanted),
        nearest and IndexRow(*nearest),
        # An earlier release kept them unmasked.
        tuple(Difference(part, *(line and masked(line, part) for line in lines)) for part, *lines in differences),
        removal and Removal(*removal),
        *others,
    )
