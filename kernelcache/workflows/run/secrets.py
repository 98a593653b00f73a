"""Keeps a command's arguments and environment out of the reasons in its report."""

import os
import re
from collections.abc import Iterable, Sequence
from itertools import pairwise

from kernelcache.support.masking import masked

# Shorter values, such as 1 or cuda, are ordinary words.
_SHORTEST = 6
# An option with no value, or a compiler's own macro. Either is often the very cause of a bypass.
_NO_SECRET = r"--?[a-z][a-z-]*|__[A-Z]+__"
# Where a long line has been cut, and the least of a secret that is hidden there.
_CUT, _SHORTEST_PIECE = "...", 3
_SECRET_NAME = r"(?i:[\w-]*(?:key|tok|secret|passw|cred|auth)[\w-]*)"


class Masks:
    """Hides, in texts, what a command was given."""

    def __init__(self, command: Sequence[str]) -> None:
        words = [*command[1:], *os.environ.values()]
        self._values = _longest_first(value for word in words for value in (word, word.partition("=")[2]))
        assigned = (word.partition("=")[::2] for word in command)
        named = [*os.environ.items(), *assigned, *(pair for pair in pairwise(command) if pair[0].startswith("-"))]
        self._secrets = _longest_first(value for name, value in named if re.fullmatch(_SECRET_NAME, name))

    def of_free_text(self, text: str, name: str) -> str:
        """Hides every argument and value, but for the `name` of what the text is about, which a report holds anyway.

        A reason for a bypass may quote a compiler's option, a path, or a library's own message.
        """
        # The job may have made an option from a secret of its own.
        text = re.sub(r"(?<!\S)(-[\w,-]+=)\S+", r"\1***", text)
        return _without(masked(text), [value for value in self._values if value != name])

    def of_key_parts(self, text: str) -> str:
        """Hides only what looks like a secret, or was given as one, since `--dtype float16` explains a miss."""
        text = _without(masked(text), self._secrets)
        for secret in self._secrets if _CUT in text else ():
            text = _without_pieces(text, secret)
        return text

    def of_changes(self, text: str) -> str:
        """Does the same for "old -> new; old -> new". What a secret has replaced was one too, of an earlier run."""
        changes = []
        for change in masked(text).split("; "):
            old, arrow, new = change.partition(" -> ")
            if arrow and self.of_key_parts(new) != new:
                old = f"{old.partition(' ')[0]} ***"
            changes.append(old + arrow + new)
        return self.of_key_parts("; ".join(changes))


def _longest_first(values: Iterable[str]) -> list[str]:
    return sorted({value for value in values if len(value) >= _SHORTEST}, key=len, reverse=True)


def _without(text: str, values: Iterable[str]) -> str:
    for value in values:
        if value in text and not re.fullmatch(_NO_SECRET, value):
            text = re.sub(rf"(?<![A-Za-z]){re.escape(value)}(?![A-Za-z])", "***", text)
    return text


def _without_pieces(text: str, secret: str) -> str:
    """Hides the start, the end or the middle of a secret, where a cut has gone through it."""
    pieces = text.split(_CUT)
    lengths = range(len(secret), _SHORTEST_PIECE - 1, -1)
    for at, piece in enumerate(pieces):
        is_cut_before, is_cut_after = at > 0, at < len(pieces) - 1
        if is_cut_before and is_cut_after and len(piece) >= _SHORTEST_PIECE and piece in secret:
            piece = "***"
        if is_cut_before and (end := next((size for size in lengths if piece.startswith(secret[-size:])), 0)):
            piece = "***" + piece[end:]
        if is_cut_after and (start := next((size for size in lengths if piece.endswith(secret[:size])), 0)):
            piece = piece[:-start] + "***"
        pieces[at] = piece
    return _CUT.join(pieces)
