"""Looks into the caches of `functools`, which hand out their results without running any Python."""

import functools
import gc
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

CACHED = type(functools.cache(len))
# Clearing a cache drops every result, so a few are enough to notice it.
_WITNESSES = 16


def results_in(cached: Any) -> Iterable[Any]:
    """Returns the results that a cached function holds, among a few other objects such as their keys."""
    _, _, limit, count = cached.cache_info()
    held = [each for each in gc.get_referents(cached) if each is not vars(cached)] if count else []
    for table in [each for each in held if type(each) is dict and len(each) == count]:
        if limit is None:
            return list(table.values())
        if type(next(iter(table.values()))).__name__ == "_lru_list_elem":
            return [each for each in held if each is not table]
    return held


def keeps_results(cached: Any) -> Callable[[], bool]:
    """Returns a function that says whether a cached function still holds the results that it holds now."""
    witnesses = {id(each): each for each in islice(results_in(cached), _WITNESSES)}
    return lambda: witnesses.keys() <= set(map(id, results_in(cached)))
