"""Finds the card that each of `prewarm`'s targets means: one that is known by name, or one that a file describes."""

import os
import re
import tomllib
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from kernelcache.compilers.targets import is_a_model, is_cuda, resolve_targets, target_words
from kernelcache.errors import ArgumentError
from kernelcache.events.report_file import MAX_BYTES
from kernelcache.support.files import read_file
from kernelcache.support.gpu_profile import Profile
from kernelcache.support.limits import cause_of
from kernelcache.support.units import tidy
from kernelcache.support.unpacking import parse_json

_MAX_ITEMS = 1_000_000
_MAX_NAME = 200


class Gpu(NamedTuple):
    """A GPU that a command is run for."""

    # As the user named it.
    name: str
    target: str
    profile: Profile | None


class Targets(NamedTuple):
    """All that `--target` has named."""

    resolved: list[str]
    # With no two alike. Triton builds the same for sm_90 and sm_90a.
    gpus: list[Gpu]


def read_targets(given: object) -> Targets:
    """Reads targets as `resolve_targets` does, and files that hold a profile. Raises ArgumentError."""
    if isinstance(given, Targets):
        return given
    named = each_target(given)
    gpus: dict[tuple[str, Profile | None], Gpu] = {}
    for gpu in named:
        if is_cuda(gpu.target):
            gpus.setdefault((gpu.target.rstrip("af"), gpu.profile), gpu)
    return Targets(list(dict.fromkeys(gpu.target for gpu in named)), list(gpus.values()))


def each_target(given: object, folder: str = "") -> list[Gpu]:
    """Lists the targets as they are named, CPUs and repeats included. A relative path starts at `folder`."""
    if not (named := [gpu for item in _items_in(given, folder) for gpu in _named_by(item, folder)]):
        raise ArgumentError("no target is named; write them like A100,H100 or sm_80,sm_90")
    return named


@cache
def known_cards() -> dict[Profile, set[str]]:
    """Returns each card that is known by name, with the words that a target may have for it."""
    table = tomllib.loads(Path(__file__).with_name("cards.toml").read_text(encoding="utf-8"))
    cards = {}
    for card in table["card"]:
        facts = card | table["limits"][f"sm_{card['major']}{card['minor']}"]
        cards[Profile(*(facts[name] for name in Profile._fields))] = set(card["words"].split())
    return cards


def _items_in(given: object, folder: str) -> Iterator[str]:
    for each in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
        text = tidy(each)
        # A path may have a comma.
        is_a_file = _is_a_path(text) and os.path.exists(os.path.join(folder, text))
        yield from [text] if is_a_file else filter(None, map(tidy, re.split("[,;]", text)))


def _is_a_path(text: str) -> bool:
    return os.sep in text or text.lower().endswith(".json")


def _named_by(item: str, folder: str) -> Iterator[Gpu]:
    try:
        words = [] if _is_a_path(item) else [(word, resolve_targets(word)) for word in target_words(item)]
    except ArgumentError:
        if not os.path.isfile(os.path.join(folder, item)):
            raise
        words = []
    if not words:
        profile = _profile_in(os.path.join(folder, os.path.expanduser(item)))
        yield Gpu(profile.name, profile.target, profile)
    for word, targets in words:
        for target in targets:
            yield Gpu(
                word if is_a_model(word) else "cpu" if word.lower() == "cpu" else target,
                target,
                _card_for(word, target),
            )


def _card_for(word: str, target: str) -> Profile | None:
    """Returns the card that a model's name means, or the commonest of an architecture."""
    parts = re.split(r"[ _-]+", re.sub(r"rtx[ _-]+", "rtx", word.lower())) if is_a_model(word) else []
    wanted = set(parts) - {"nvidia", "tesla", "geforce", ""}
    fitting = (card for card, words in known_cards().items() if card.target == target.rstrip("af") and wanted <= words)
    return next(fitting, None)


def _profile_in(path: str) -> Profile:
    """Reads a profile, or a run's report that holds one."""
    try:
        facts = parse_json(read_file(path, MAX_BYTES), _MAX_ITEMS)
    except OSError as error:
        raise ArgumentError(f"the profile {path} cannot be read: {cause_of(error)}") from None
    except ValueError as error:
        raise ArgumentError(f"the profile {path} is not JSON ({error}); `kernelcache profile` writes one") from None
    if isinstance(facts, dict) and "job" in facts and not (facts := facts.get("gpu")):
        raise ArgumentError(f"the run of {path} used no GPU, so its report has no profile")
    if not isinstance(facts, dict):
        raise ArgumentError(f"{path} is not a profile; `kernelcache profile` writes one")
    for name in Profile._fields:
        if problem := _problem_with(name, facts.get(name)):
            raise ArgumentError(f"the profile {path} needs {name!r}, as {problem}")
    profile = Profile(*(facts[name] for name in Profile._fields))
    return profile._replace(name=profile.name.strip())


def _problem_with(name: str, value: object) -> str:
    """Says what a fact must be, or returns "" if it is that."""
    if name == "name":
        is_sound = isinstance(value, str) and value.isprintable() and 0 < len(value.strip()) <= _MAX_NAME
        return "" if is_sound else f"one line of at most {_MAX_NAME} characters"
    # The driver gives all but the memory as a C int.
    least, most = {"minor": (0, 9), "major": (3, 29), "memory_bytes": (1, 1 << 41)}.get(name, (1, 2**31 - 1))
    return "" if type(value) is int and least <= value <= most else f"a whole number from {least} to {most:,}"
