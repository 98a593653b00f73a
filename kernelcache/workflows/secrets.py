"""Keeps a command's arguments and environment out of the reasons in its report."""

import os
import re
from collections.abc import Callable, Sequence

# Shorter values, such as 1 or cuda, are ordinary words.
_SHORTEST = 6
_PREDEFINED_MACRO = r"__[A-Z]+__"


def masker(command: Sequence[str]) -> Callable[[str, str], str]:
    """Returns a function that hides, in a text, each of the command's arguments and each variable's value.

    A reason for a bypass may quote a compiler's option, a path, or a library's own message. The function also takes
    the name of what the text is about, which the report holds anyway.
    """
    words = [*command[1:], *os.environ.values()]
    values = {value for word in words for value in (word, word.partition("=")[2]) if len(value) >= _SHORTEST}
    longest_first = sorted(values, key=len, reverse=True)

    def masked(text: str, name: str) -> str:
        # The job may have made an option from a secret of its own.
        text = re.sub(r"(?<!\S)(-[\w-]+=|-D\w+=)\S+", r"\1***", text)
        for value in longest_first:
            if value in text and value != name and not re.fullmatch(_PREDEFINED_MACRO, value):
                text = re.sub(rf"(?<![A-Za-z]){re.escape(value)}(?![A-Za-z])", "***", text)
        return text

    return masked
