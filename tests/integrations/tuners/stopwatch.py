"""Tells a job whether a library has timed anything, by the CUDA events that it reads."""

import torch

readings = []
_read = torch.cuda.Event.elapsed_time


def _noted(start, end):
    readings.append(_read(start, end))
    return readings[-1]


torch.cuda.Event.elapsed_time = _noted


def watched(function, *arguments, **options):
    """Calls a function that tunes, and returns whether it timed anything, and its result."""
    before = len(readings)
    result = function(*arguments, **options)
    return {"timed": len(readings) > before, "chose": result}
