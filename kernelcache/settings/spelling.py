"""Suggests the right name for a misspelt variable or key."""

import re
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from kernelcache.support.imports import late

if TYPE_CHECKING:
    import difflib
else:
    difflib = late("difflib")

# Matches our name in lower case, and its likely misspellings, such as kernel-cache and kernalcache.
LIKE_OUR_NAME = r"k[ernals]{4,7}[-_ ]?c[aches]{3,5}"
_PREFIX = "KERNELCACHE_"
# Lower, and the variables that Kubernetes makes for a service called kernelcache would count as misspelt.
_LIKENESS = 0.75


def closest(word: str, meanings: Mapping[str, str], likeness: float = _LIKENESS) -> str | None:
    """Returns the meaning of the spelling that is most like `word`, if any is like it."""
    found = difflib.get_close_matches(word[:100], meanings, 1, likeness)
    return meanings[found[0]] if found else None


def misspelt_variables(
    unknown: Collection[str], by_argument: Mapping[str, str], others: Collection[str]
) -> dict[str, str]:
    """Maps each of the `unknown` variables that looks like one of ours to that one.

    `by_argument` has the settings' variables by their names as arguments, which people also try.
    """
    known = {*by_argument.values(), *others}
    meanings = {variable.removeprefix(_PREFIX): variable for variable in known}
    meanings |= {argument.upper(): variable for argument, variable in by_argument.items()}
    found = {}
    for name in sorted(unknown):
        # Most are another program's, such as KMP_AFFINITY, and are not worth compiling the pattern for.
        match = name[1:2].lower() in "ernals" and re.fullmatch(rf"{LIKE_OUR_NAME}_+(.+)", name.lower())
        if match and (meant := closest(match[1].upper(), meanings)):
            found[name] = meant
    return found
