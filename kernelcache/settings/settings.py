"""Settings: an argument wins over the environment, which wins over the default."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from kernelcache.errors import ArgumentError
from kernelcache.settings.address import Address, parse_address
from kernelcache.support import units
from kernelcache.support.units import Secret


def _parse_limit(value: object) -> int:
    size = units.parse_size(value)
    if size == 0:
        raise ArgumentError("a limit of 0 would store nothing; for that, set KERNELCACHE_DISABLE=1")
    return size


def _parse_bundles(value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        return tuple(units.parse_path(path) for path in map(units.tidy, value.split(os.pathsep)) if path)
    return tuple(map(units.parse_path, value if isinstance(value, Iterable) else [value]))


def _parse_remote(value: object) -> Address | None:
    return None if value == "" else parse_address(value)


def _parse_toolchain(value: object) -> str:
    text = units.tidy(value).lower()
    if text not in ("exact", "any"):
        raise ArgumentError(f"{value!r} is neither 'exact' nor 'any'")
    return text


def _parse_adapters(value: object) -> tuple[str, ...]:
    words = tuple(units.tidy(word) for word in re.findall(r"[^\s,;]+", units.tidy(value).lower()))
    for word in words:
        if not re.fullmatch(r"-?\w[\w.]*", word):
            raise ArgumentError(f"{word!r} is not an adapter's name; write them like cupy,triton or -triton")
    return words


class Setting(NamedTuple):
    """A setting's variable, how its text is read, and its default."""

    variable: str
    parse: Callable[[object], Any]
    default: object


SETTINGS = {
    "directory": Setting("KERNELCACHE_DIR", units.parse_path, None),
    "max_size": Setting("KERNELCACHE_MAX_SIZE", _parse_limit, 5 * 1000**3),
    "bundles": Setting("KERNELCACHE_BUNDLES", _parse_bundles, ()),
    "remote": Setting("KERNELCACHE_REMOTE", _parse_remote, None),
    "remote_read_only": Setting("KERNELCACHE_REMOTE_READ_ONLY", units.parse_switch, False),
    "remote_timeout": Setting("KERNELCACHE_REMOTE_TIMEOUT", units.parse_timeout, 1.0),
    "remote_token": Setting("KERNELCACHE_REMOTE_TOKEN", units.parse_secret, None),
    "signing_key": Setting("KERNELCACHE_SIGNING_KEY", units.parse_secret, None),
    "strict": Setting("KERNELCACHE_STRICT", units.parse_switch, False),
    "toolchain": Setting("KERNELCACHE_TOOLCHAIN", _parse_toolchain, "exact"),
    "disable": Setting("KERNELCACHE_DISABLE", units.parse_switch, False),
    "log": Setting("KERNELCACHE_LOG", units.parse_level, None),
    "max_wait": Setting("KERNELCACHE_MAX_WAIT", units.parse_wait, 2 * 3600.0),
    "adapters": Setting("KERNELCACHE_ADAPTERS", _parse_adapters, ("all",)),
    "cc_keep_paths": Setting("KERNELCACHE_CC_KEEP_PATHS", units.parse_switch, False),
}


class Settings(NamedTuple):
    """The value of every setting."""

    directory: str | None
    max_size: int
    bundles: tuple[str, ...]
    remote: Address | None
    remote_read_only: bool
    remote_timeout: float
    remote_token: Secret | None
    signing_key: Secret | None
    strict: bool
    toolchain: str
    disable: bool
    log: int | None
    max_wait: float
    # Names to use, names to leave out with a - before them, "all" or "none".
    adapters: tuple[str, ...]
    cc_keep_paths: bool
    # For each setting: "argument", "environment" or "default".
    origins: Mapping[str, str]
    # Bad variables, each replaced by its default: a job warns and goes on, the CLI refuses.
    problems: tuple[str, ...]


def environment() -> tuple[str, ...]:
    """Returns the text of each setting's variable."""
    return tuple(os.environ.get(setting.variable, "") for setting in SETTINGS.values())


def _as_typed(setting: Setting, text: str) -> str:
    """Tidies a variable. A secret is left to its parser, so that one text is one key wherever it is given."""
    return text if setting.parse is units.parse_secret else units.tidy(text)


def read_settings(**arguments: object) -> Settings:
    """Reads every setting. A bad argument raises ArgumentError; a bad variable is listed under `problems`."""
    chosen: dict[str, Any] = {}
    origins = {}
    problems = []
    for (name, setting), text in zip(SETTINGS.items(), environment()):
        chosen[name], origins[name] = setting.default, "default"
        if arguments.get(name) is not None:
            try:
                chosen[name], origins[name] = setting.parse(arguments[name]), "argument"
            except ArgumentError as error:
                raise ArgumentError(f"{name}: {error}") from None
        elif units.tidy(text):
            try:
                chosen[name], origins[name] = setting.parse(_as_typed(setting, text)), "environment"
            except ArgumentError as error:
                problems.append(f"{setting.variable}: {error}")
    return Settings(**chosen, origins=origins, problems=tuple(problems))
