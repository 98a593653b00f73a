"""Finds and reads the config file: kernelcache.toml, or the [tool.kernelcache] table of a pyproject.toml."""

import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from kernelcache.errors import ArgumentError
from kernelcache.support.files import open_plain_file
from kernelcache.support.imports import late
from kernelcache.support.limits import cause_of
from kernelcache.support.table import Table
from kernelcache.support.units import parse_path, tidy

if TYPE_CHECKING:
    import tomllib
else:
    tomllib = late("tomllib")

CONFIG_VARIABLE = "KERNELCACHE_CONFIG"
# Set by `run` and `install` to the file that they found, so that it holds for a child in another working directory.
# It is apart from CONFIG_VARIABLE, which also vouches for the file's remote.
FOUND_VARIABLE = "_KERNELCACHE_FOUND_CONFIG"
_OWN_NAME, _PROJECT_NAME = "kernelcache.toml", "pyproject.toml"
_MAX_BYTES = 1 << 20
# Most pyproject.toml files have nothing for us, and are then not parsed: importing the parser would slow every start.
_OUR_TABLE = re.compile(rb"""^[^#=\n]*tool["' \t]*\.["' \t]*kernelcache\b(?!-)|^\[tool\]""", re.MULTILINE)


class ConfigFile(NamedTuple):
    """What a config file says, before any value has been checked."""

    path: str
    # Whether KERNELCACHE_CONFIG names it. Otherwise it was found from the working directory.
    is_named: bool
    values: Mapping[str, Any] = {}
    # Why none of it is used, or "".
    fault: str = ""
    # Whether that is because another user owns it.
    is_foreign: bool = False
    # Of a file that cannot be used: whether it seems to ask for signatures, which must then not go unchecked.
    mentions_keys: bool = False


# By the file's text.
_parsed: Table[bytes, dict[str, Any]] = Table(16)


def whereabouts() -> tuple[str, str, str]:
    """Returns all that decides which file is read: two variables, and the working directory."""
    named, found = os.environ.get(CONFIG_VARIABLE, ""), os.environ.get(FOUND_VARIABLE, "")
    try:
        return named, found, "" if found or tidy(named) else os.getcwd()
    except OSError:
        return named, found, ""


def find_config() -> ConfigFile | None:
    """Reads the file that KERNELCACHE_CONFIG names, or else the nearest one at or above the working directory."""
    named, found, folder = whereabouts()
    if (named := tidy(named)).lower() == "none":
        return None
    if named:
        try:
            path = parse_path(named)
        except ArgumentError as error:
            return ConfigFile(named, True, fault=str(error))
        return _read(path, is_named=True) or ConfigFile(path, True, fault="it has no [tool.kernelcache] table")
    if found:
        return _read(found, is_named=False)
    while folder:
        for name in (_OWN_NAME, _PROJECT_NAME):
            path = os.path.join(folder, name)
            if os.access(path, os.F_OK) and (config := _read(path, is_named=False)):
                return config
        folder = "" if folder == os.sep else os.path.dirname(folder)
    return None


def _read(path: str, *, is_named: bool) -> ConfigFile | None:
    """Returns None for a pyproject.toml that has nothing for us."""
    config, is_shared = ConfigFile(path, is_named), os.path.basename(path) == _PROJECT_NAME
    try:
        data, owners = _contents_and_owners(path)
    except OSError as error:
        return None if is_shared and not is_named else config._replace(fault=cause_of(error))
    if is_shared and not _OUR_TABLE.search(data):
        return None
    try:
        document = _parsed.get(data) or _parsed.insert(data, tomllib.loads(data.decode("utf-8-sig")))
    except UnicodeDecodeError:
        config = config._replace(fault="it is not UTF-8 text")
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        config = config._replace(fault=f"it is not valid TOML: {error}")
    else:
        if (values := _our_table(document, is_shared)) is None:
            return None
        config = config._replace(values=values)
    if strangers := owners - {0, os.geteuid()}:
        fault = f"it belongs to uid {min(strangers)}, which is neither this user nor root"
        config = config._replace(values={}, fault=fault, is_foreign=True)
    return config._replace(mentions_keys=bool(config.fault) and b"trusted" in data.replace(b"\0", b"").lower())


def _contents_and_owners(path: str) -> tuple[bytes, set[int]]:
    with open_plain_file(os.path.realpath(path)) as file:
        status = os.fstat(file.fileno())
        if status.st_size > _MAX_BYTES:
            raise OSError("it is over the limit of 1 MiB")
        # Whoever owns a link chooses the file.
        return file.read(), {status.st_uid, os.lstat(path).st_uid}


def _our_table(document: dict[str, Any], is_shared: bool) -> dict[str, Any] | None:
    """A file of our own may have its keys at the top, or under the heading that they have in a pyproject.toml."""
    tools = document.get("tool")
    table = tools.get("kernelcache") if isinstance(tools, dict) else None
    if is_shared:
        return table if isinstance(table, dict) else None
    values = dict(document)
    for heading, nested in (("tool", table), ("kernelcache", document.get("kernelcache"))):
        if isinstance(nested, dict):
            del values[heading]
            values |= nested
    return values
