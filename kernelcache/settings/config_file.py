"""Finds and reads the config file: kernelcache.toml, or the [tool.kernelcache] table of a pyproject.toml."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from kernelcache.errors import ArgumentError
from kernelcache.settings.spelling import LIKE_OUR_NAME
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
# The parser takes a kilobyte for each table, and memory by the square of a dotted key's length.
_MAX_MARKS, _MAX_KEY_PARTS = 50_000, 32
_LONG_KEY = rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{_MAX_KEY_PARTS}}}"""
# Most pyproject.toml files have nothing for us, and are then not parsed: importing the parser would slow every start.
_OUR_TABLE = rf"""(?m)^[^#=\n]*[.\[]["' \t]*+{LIKE_OUR_NAME}\b(?!-)|^[^#\w\n]*tool["' \t]*[\]=]""".encode()
# Makes all that can start our name in a heading or a dotted key come to ".keeee", and "tool" to "tooe".
_BLURRED = bytes.maketrans(b"[rnals", b".eeeee")
_LIKE_OWN_NAME = rf"\.?{LIKE_OUR_NAME}\.toml(\.txt)?"
# A job may start in a data set's folder, which must not be listed whole.
_NAMES_LISTED = 2000


class ConfigFile(NamedTuple):
    """What a config file says, before any value has been checked."""

    path: str
    # Whether KERNELCACHE_CONFIG names it. Otherwise it was found from the working directory.
    is_named: bool
    # Its keys as they are spelt, with their values. Two may be spellings of one.
    values: Sequence[tuple[str, Any]] = ()
    # Why none of it is used, or "".
    fault: str = ""
    # Whether that is because another user owns it.
    is_foreign: bool = False
    # Of another user's file: whether it seems to ask for signatures, which must then not go unchecked.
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
        # Its name or a file beside it may be why it is refused, so its folder is searched again.
        return _config_in(os.path.dirname(found)) or _read(found, is_named=False)
    while folder:
        if config := _config_in(folder):
            return config
        folder = "" if folder == os.sep else os.path.dirname(folder)
    return None


def _config_in(folder: str) -> ConfigFile | None:
    spellings = _spellings_in(folder)
    for names in spellings:
        if not (found := _read_all(folder, names)):
            continue
        config, name = found[0], os.path.basename(found[0].path).lower()
        if name not in (_OWN_NAME, _PROJECT_NAME):
            return config._replace(values=(), fault=f"its name is misspelt; rename it to {_OWN_NAME}")
        if len(found) > 1:
            return config._replace(values=(), fault=f"{found[1].path} differs only in letter case; keep one of them")
        # It would hide the settings of a pyproject.toml, which may be those that ask for signatures.
        hidden = _read_all(folder, next(spellings)) if name == _OWN_NAME and not config.fault else []
        if hidden and not hidden[0].is_foreign:
            return config._replace(values=(), fault=f"{hidden[0].path} has settings too; keep them in one of the two")
        return config
    return None


def _read_all(folder: str, names: list[str]) -> list[ConfigFile]:
    """Reads those of a folder's files that have settings. Another user's counts only if there is no other."""
    paths = (os.path.join(folder, name) for name in names)
    found = [config for path in paths if os.access(path, os.F_OK) and (config := _read(path, is_named=False))]
    return [config for config in found if not config.is_foreign] or found[:1]


def _spellings_in(folder: str) -> Iterator[list[str]]:
    """Yields a folder's names for a file of our own, in any letter case, then for a pyproject.toml, then misspelt."""
    listed = None
    with suppress(OSError), os.scandir(folder) as entries:
        listed = [entry.name for entry in islice(entries, _NAMES_LISTED)]
    is_whole = listed is not None and len(listed) < _NAMES_LISTED
    listed = [each for each in listed or () if ".toml" in each.lower()]
    if is_whole and not listed:
        return
    for name, in_camel_case in ((_OWN_NAME, "KernelCache"), (_PROJECT_NAME, "PyProject")):
        if is_whole:
            yield sorted(each for each in listed if each.lower() == name)
            continue
        stems = (in_camel_case.lower(), in_camel_case, in_camel_case.capitalize(), in_camel_case.upper())
        usual = (f"{stem}.{ending}" for stem in stems for ending in ("toml", "TOML", "Toml"))
        yield list(islice((each for each in usual if os.access(os.path.join(folder, each), os.F_OK)), 1))
    others = {each for each in listed if each.lower() != _PROJECT_NAME}
    yield sorted(each for each in others if "k" in each[:2].lower() and re.fullmatch(_LIKE_OWN_NAME, each.lower()))


def _read(path: str, *, is_named: bool) -> ConfigFile | None:
    """Returns None for a pyproject.toml that has nothing for us."""
    config, is_shared = ConfigFile(path, is_named), os.path.basename(path).lower() == _PROJECT_NAME
    try:
        data, owners = _contents_and_owners(path)
    except OSError as error:
        return None if is_shared and not is_named else config._replace(fault=cause_of(error))
    # Without its NULs, a file in UTF-16 can be searched too.
    letters = data.replace(b"\0", b"").lower()
    if is_shared and not _may_have_our_table(letters):
        return None
    try:
        if (values := _our_values(_parsed.get(data) or _parsed.insert(data, parse_toml(data)), is_shared)) is None:
            return None
        config = config._replace(values=values)
    except ArgumentError as error:
        config = config._replace(fault=str(error))
    if strangers := owners - {0, os.geteuid()}:
        fault = f"it belongs to uid {min(strangers)}, which is neither this user nor root"
        return config._replace(values=(), fault=fault, is_foreign=True, mentions_keys=b"trusted" in letters)
    return config


def _may_have_our_table(letters: bytes) -> bool:
    """Searches a pyproject.toml. A rough look settles it for most, in a tenth of the time that the patterns take."""
    rough = b"\n" + letters.translate(_BLURRED, b"\"' \t")
    pieces = [piece.rpartition(b"\n") for piece in rough.split(b".keeee")[:-1]]
    # What each line has before its first likely name.
    before = [text for _, newline, text in pieces if newline]
    if b"tooe]" not in rough and b"tooe=" not in rough and all(b"=" in text or b"#" in text for text in before):
        return False
    return bool(re.search(LIKE_OUR_NAME.encode(), letters) and re.search(_OUR_TABLE, letters))


def parse_toml(data: bytes) -> dict[str, Any]:
    """Reads TOML, or raises ArgumentError."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ArgumentError("it is not UTF-8 text") from None
    if text.count(".") >= _MAX_KEY_PARTS and re.search(_LONG_KEY, text):
        raise ArgumentError(f"a dotted key in it is nested past the limit of {_MAX_KEY_PARTS} parts")
    if sum(map(text.count, ".[{")) > _MAX_MARKS:
        raise ArgumentError(f"it is over the limit of {_MAX_MARKS:,} dots and brackets")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ArgumentError(f"it is not valid TOML: {str(error)[-200:]}") from None
    except RecursionError:
        raise ArgumentError("a value in it is nested too deeply") from None
    except ValueError:
        raise ArgumentError("a number in it has too many digits") from None


def _contents_and_owners(path: str) -> tuple[bytes, set[int]]:
    with open_plain_file(os.path.realpath(path) if os.path.islink(path) else path) as file:
        status = os.fstat(file.fileno())
        if status.st_size > _MAX_BYTES:
            raise OSError("it is over the limit of 1 MiB")
        # Whoever owns a link chooses the file.
        return file.read(), {status.st_uid, os.lstat(path).st_uid}


def _our_values(document: dict[str, Any], is_shared: bool) -> list[tuple[str, Any]] | None:
    """A file of our own may have its keys at the top, or under the heading that they have in a pyproject.toml."""
    if misspelt := next(_misspelt_tables(document, is_shared), None):
        raise ArgumentError(f"[{misspelt[:100]}] is not a table of kernelcache; did you mean [tool.kernelcache]?")
    tables, others = [], []
    for key, value in document.items():
        if _is(key, "tool") and isinstance(value, dict):
            tables += [table for name, table in value.items() if _is(name, "kernelcache")]
            others += [(f"{key}.{name}", table) for name, table in value.items() if not _is(name, "kernelcache")]
        elif _is(key, "kernelcache") and not is_shared:
            tables.append(value)
        else:
            others.append((key, value))
    if not all(isinstance(table, dict) for table in tables):
        raise ArgumentError("its kernelcache is not a table; write [tool.kernelcache]")
    values = [pair for table in tables for pair in table.items()]
    if is_shared:
        return values if tables else None
    return others + values


def _misspelt_tables(document: dict[str, Any], is_shared: bool) -> Iterator[str]:
    """Yields the headings that are like ours and are not read, such as tool.kernel-cache and tools.kernelcache."""
    for key, table in document.items():
        if not isinstance(table, dict):
            continue
        if _is_like_ours(key) and (is_shared or not _is(key, "kernelcache")):
            yield key
        for name, inner in table.items():
            if isinstance(inner, dict) and _is_like_ours(name) and not (_is(key, "tool") and _is(name, "kernelcache")):
                yield f"{key}.{name}"


def _is_like_ours(key: str) -> bool:
    return bool(re.fullmatch(LIKE_OUR_NAME, key.strip().lower()))


def _is(key: str, name: str) -> bool:
    return key.strip().lower() == name
