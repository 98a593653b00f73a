"""Reads a plan's file, and deals its cells out to shards."""

import json
import math
import os
import re
import shlex
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from kernelcache.compilers.targets import is_a_model, is_cuda
from kernelcache.errors import ArgumentError
from kernelcache.settings import spelling
from kernelcache.settings.config_file import parse_toml
from kernelcache.settings.labels import parse_job
from kernelcache.support.files import read_file
from kernelcache.support.limits import cause_of
from kernelcache.support.units import parse_wait, tidy
from kernelcache.workflows.prewarming.gpus import Gpu, each_target
from kernelcache.workflows.prewarming.plans.cells import Cell
from kernelcache.workflows.prewarming.plans.variables import FIXED_VARIABLES
from kernelcache.workflows.prewarming.prewarm import MAX_GPUS

MAX_BYTES, MAX_CELLS, MAX_TARGETS = 1 << 20, 10_000, 100
_FAULTS_NAMED = 10
# What people write for a key, though it is not spelt like it.
_OTHER_WORDS = {
    "timeout": "time_limit",
    "cmd": "command",
    "args": "command",
    "run": "command",
    "script": "command",
    "environment": "env",
    "num_gpus": "gpus",
    "arch": "targets",
}
# Only a shell gives these a meaning. A program would take one for an argument, and ignore the rest of the line.
_SHELL_OPERATOR = r"&&?|\|[|&]?|;|[12&]?>>?|[12]?>&[12]|<"
_Parsers = Mapping[str, Callable[[Any], Any]]


class Plan(NamedTuple):
    """A plan's cells, job by job."""

    path: str
    cells: list[Cell]

    @property
    def folder(self) -> str:
        """Where its commands run."""
        return os.path.dirname(self.path)

    def shard(self, index: int, count: int) -> "Plan":
        """Returns one of `count` parts, counted from 1. Every cell is in exactly one, and a part may be empty."""
        return self._replace(cells=self.cells[index - 1 :: count])


def parse_shard(value: object) -> tuple[int, int]:
    """Reads I/N. Raises ArgumentError."""
    match = re.fullmatch(r"([0-9]{1,9})\s*/\s*([0-9]{1,9})", tidy(value))
    if not (match and 1 <= int(match[1]) <= int(match[2])):
        raise ArgumentError(f"{value!r} is not a shard; write I/N, such as 1/4, where I counts from 1 to N")
    return int(match[1]), int(match[2])


def read_plan(path: str, time_limit: float | None = None) -> Plan:
    """Reads a plan, whose jobs get `time_limit` unless they have their own. Raises ArgumentError with its faults."""
    try:
        # Kubernetes mounts a ConfigMap's files as links.
        document = parse_toml(read_file(os.path.realpath(path), MAX_BYTES))
    except OSError as error:
        raise ArgumentError(f"the plan {path} cannot be read: {cause_of(error)}") from None
    except ArgumentError as error:
        raise ArgumentError(f"the plan {path} is refused: {error}") from None
    reader = _Reader(os.path.dirname(path), time_limit)
    cells = reader.cells_in(document)
    if reader.faults:
        raise ArgumentError("\n  ".join([f"the plan {path} is refused:", *reader.faults[:_FAULTS_NAMED]]))
    return Plan(path, cells)


class _Reader:
    """Reads on past a fault, so that one try shows them all."""

    def __init__(self, folder: str, time_limit: float | None) -> None:
        self.faults: list[str] = []
        self._folder, self._time_limit = folder, time_limit
        self._of_a_job: _Parsers = {
            "name": _name,
            "command": _command,
            "targets": self._targets,
            "env": _env,
            "gpus": _gpus,
            "real_gpu": _switch,
            "time_limit": _time,
            "may_bypass": _switch,
        }

    def cells_in(self, document: dict[str, Any]) -> list[Cell]:
        # To TOML, [[Job]] and [[job]] start two lists.
        lists = {key: value for key, value in document.items() if _key(key) == "job" and isinstance(value, list)}
        document = {key: value for key, value in document.items() if key not in lists}
        if lists:
            document[next(iter(lists))] = [table for each in lists.values() for table in each]
        top = self._values(document, {"targets": self._targets, "job": _tables}, "")
        if not top.get("job") and not self.faults:
            self.faults.append("it has no job; start each with [[job]]")
        cells, names = list[Cell](), set[str]()
        for number, table in enumerate(top.get("job") or (), 1):
            place = _place_of(table, number)
            job = {"targets": top["targets"]} if "targets" in top else {}
            job |= self._values(table, self._of_a_job, place)
            self.faults += [f"{place}{key} is missing" for key in ("name", "command", "targets") if key not in job]
            if name := job.get("name"):
                if name.casefold() in names:
                    self.faults.append(f"{place}name: an earlier job has the same one")
                names.add(name.casefold())
            if job.get("real_gpu") and (job.get("gpus") == 0 or not all(map(_is_a_gpu, job.get("targets") or ()))):
                self.faults.append(f"{place}real_gpu: its targets must all be GPUs, and gpus must not be 0")
            if not self.faults:
                cells += self._cells_of(job)
            if len(cells) > MAX_CELLS:
                self.faults.append(f"it is over the limit of {MAX_CELLS:,} cells, each a job for a target")
            if len(cells) > MAX_CELLS or len(self.faults) >= _FAULTS_NAMED:
                break
        return cells

    def _cells_of(self, job: dict[str, Any]) -> list[Cell]:
        how = job.get("env", {}), job.get("gpus", 1), job.get("real_gpu", False)
        time_limit, may_bypass = job.get("time_limit", self._time_limit), job.get("may_bypass", False)
        return [Cell(job["name"], gpu, job["command"], *how, time_limit, may_bypass) for gpu in job["targets"]]

    def _values(self, table: dict[str, Any], parsers: _Parsers, place: str) -> dict[str, Any]:
        """Parses a table's values. A bad one is None, so that its key does not count as missing too."""
        values: dict[str, Any] = {}
        for written, value in table.items():
            if len(self.faults) >= _FAULTS_NAMED:
                break
            if (key := _key(written)) not in parsers:
                self.faults.append(f"{place}{written[:100]!r} is not a key; {self._advice_on(key, parsers)}")
            elif key in values:
                self.faults.append(f"{place}{key} is set twice")
            else:
                values[key] = None
                try:
                    values[key] = parsers[key](value)
                except ArgumentError as error:
                    self.faults.append(f"{place}{key}: {str(error)[:500]}")
        return values

    def _advice_on(self, unknown: str, parsers: _Parsers) -> str:
        meant = spelling.closest(unknown, {key: key for key in (*parsers, *self._of_a_job)} | _OTHER_WORDS)
        if meant and meant not in parsers:
            return f"{meant} belongs under a [[job]]"
        return f"did you mean {meant}?" if meant else f"the keys are {', '.join(parsers)}"

    def _targets(self, value: Any) -> list[Gpu]:
        texts = value if isinstance(value, list) else [value]
        if not all(isinstance(text, str) and "\0" not in text for text in texts):
            raise ArgumentError('it must be a list of texts, such as ["A100", "H100"]')
        if sum(len(re.findall(r"[^,;]+", text)) for text in texts) > MAX_TARGETS:
            raise ArgumentError(f"it is over the limit of {MAX_TARGETS} targets")
        distinct: dict[object, Gpu] = {}
        for gpu in each_target(texts, self._folder):
            is_typed = is_a_model(gpu.name) and not (gpu.profile and gpu.name == gpu.profile.name)
            name = gpu.name.strip().upper() if is_typed else gpu.name
            # The profiles of two nodes can differ in all but the card's name.
            if namesakes := sum(each.name.partition(" #")[0] == name for each in distinct.values()):
                name += f" #{namesakes + 1}"
            distinct.setdefault((gpu.target, gpu.profile), gpu._replace(name=name))
        return list(distinct.values())


def _key(written: str) -> str:
    return re.sub(r"[\s-]", "_", written.strip().lower())


def _place_of(table: dict[str, Any], number: int) -> str:
    """Starts the message of a job's fault: with its name, or else its number."""
    name = next((value for key, value in table.items() if _key(key) == "name"), None)
    return f"job {tidy(name)[:100]!r}: " if isinstance(name, str) and tidy(name) else f"job {number}: "


def _is_a_gpu(gpu: Gpu) -> bool:
    return is_cuda(gpu.target)


def _tables(value: Any) -> list[dict[str, Any]]:
    if not (isinstance(value, list) and all(isinstance(each, dict) for each in value)):
        raise ArgumentError("start each job with [[job]], in double brackets")
    return value


def _name(value: Any) -> str:
    if not (isinstance(value, str) and tidy(value).isprintable()):
        raise ArgumentError("it must be one line of text")
    return parse_job(value)


def _command(value: Any) -> tuple[str, ...]:
    if not (isinstance(value, list) and value):
        example = '["python", "train.py"]'
        with suppress(ValueError):
            if isinstance(value, str) and 0 < len(value) < 200 and (words := shlex.split(value)):
                if any(re.fullmatch(_SHELL_OPERATOR, word) for word in words):
                    words = ["sh", "-c", value]
                example = json.dumps(words, ensure_ascii=False)
        raise ArgumentError(f"it must be a list of words, such as {example}")
    for number, word in enumerate(value, 1):
        if not isinstance(word, str) or "\0" in word:
            raise ArgumentError(f"word {number} must be text in quotes, with no NUL")
        if re.fullmatch(_SHELL_OPERATOR, word.strip()):
            raise ArgumentError(f'{word.strip()} needs a shell; write ["sh", "-c", "THE WHOLE LINE"]')
    if not value[0].strip():
        raise ArgumentError("its first word, the program, is empty")
    return value[0].strip(), *value[1:]


def _env(value: Any) -> dict[str, str]:
    if not isinstance(value, dict):
        raise ArgumentError('it must be a table, such as { BATCH = "32" }')
    variables = {}
    for written, text in value.items():
        if not re.fullmatch(r"[^=\s\0]+", name := written.strip()):
            raise ArgumentError(f"{written[:100]!r} is not a variable's name")
        if name in FIXED_VARIABLES:
            raise ArgumentError(f"{name} is the same for all jobs; set it for `prewarm` itself")
        if name in variables:
            raise ArgumentError(f"{name[:100]} is set twice")
        # TOML would read 8.10 as 8.1, and programs differ in how they spell true.
        if not ((type(text) is int and text.bit_length() <= 64) or (isinstance(text, str) and "\0" not in text)):
            raise ArgumentError(f"the value of {name[:100]} must be text in quotes, with no NUL, or a whole number")
        variables[name] = str(text)
    return variables


def _gpus(value: Any) -> int:
    if not (type(value) is int and 0 <= value <= MAX_GPUS):
        raise ArgumentError(f"it must be a whole number from 0 to {MAX_GPUS}")
    return value


def _switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ArgumentError("it must be true or false")
    return value


def _time(value: Any) -> float:
    is_plain = isinstance(value, str | float) or (type(value) is int and value.bit_length() <= 64)
    if not (is_plain and 0 < (seconds := parse_wait(value)) < math.inf):
        raise ArgumentError('it must be a time above 0, such as 600 or "10m"')
    return seconds
