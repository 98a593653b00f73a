"""Settings: an argument wins over a variable, that over the config file, and that over the default."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from kernelcache.entries.signing import Keys, parse_private_key, parse_trusted_keys
from kernelcache.errors import ArgumentError
from kernelcache.settings import spelling
from kernelcache.settings.address import Address, parse_address
from kernelcache.settings.config_file import CONFIG_VARIABLE, ConfigFile, find_config, whereabouts
from kernelcache.settings.labels import parse_job, parse_labels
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
    is_off = value == "" or (isinstance(value, str) and units.tidy(value).lower() in ("none", "off"))
    return None if is_off else parse_address(value)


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
    "private_key": Setting("KERNELCACHE_PRIVATE_KEY", parse_private_key, None),
    "trusted_keys": Setting("KERNELCACHE_TRUSTED_KEYS", parse_trusted_keys, ()),
    "strict": Setting("KERNELCACHE_STRICT", units.parse_switch, False),
    "toolchain": Setting("KERNELCACHE_TOOLCHAIN", _parse_toolchain, "exact"),
    "disable": Setting("KERNELCACHE_DISABLE", units.parse_switch, False),
    "log": Setting("KERNELCACHE_LOG", units.parse_level, None),
    "max_wait": Setting("KERNELCACHE_MAX_WAIT", units.parse_wait, 2 * 3600.0),
    "adapters": Setting("KERNELCACHE_ADAPTERS", _parse_adapters, ("all",)),
    "cc_keep_paths": Setting("KERNELCACHE_CC_KEEP_PATHS", units.parse_switch, False),
    "auto": Setting("KERNELCACHE_AUTO", units.parse_switch, False),
    "job": Setting("KERNELCACHE_JOB", parse_job, None),
    "labels": Setting("KERNELCACHE_LABELS", parse_labels, {}),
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
    # All of the keys, or None if no signature is made or checked.
    signing_key: Keys | None
    private_key: Secret | None
    trusted_keys: tuple[str, ...]
    strict: bool
    toolchain: str
    disable: bool
    log: int | None
    max_wait: float
    # Names to use, names to leave out with a - before them, "all" or "none".
    adapters: tuple[str, ...]
    cc_keep_paths: bool
    auto: bool
    # The job's name, or None if its command or its scheduler is to give one.
    job: str | None
    labels: Mapping[str, str]
    # For each setting: "argument", "environment", "file" or "default".
    origins: Mapping[str, str]
    # Bad values, each passed over: a job warns and goes on, the CLI refuses.
    problems: tuple[str, ...]
    # What was ignored, and is worth a warning anywhere.
    notices: tuple[str, ...] = ()
    # The path of the config file that was read.
    config_file: str | None = None
    # Why the config file is refused, which is also among the problems. It may have asked for signatures, so no remote
    # and no bundle is used then, whoever names it.
    config_fault: str = ""


# Variables that are read, and are not settings of a cache.
_OTHER_VARIABLES = (CONFIG_VARIABLE, "KERNELCACHE_SERVE_TOKEN", "KERNELCACHE_SERVE_READ_TOKEN")
_VARIABLES = tuple(setting.variable for setting in SETTINGS.values())
_SECRETS = ("remote_token", "signing_key", "private_key")
# Python's start-up reads only the variable of `auto`.
_NOT_IN_A_FILE = (*_SECRETS, "auto")
_KEYS = ("private_key", "trusted_keys")
_KEY_VARIABLES = tuple(SETTINGS[name].variable for name in (*_KEYS, "signing_key"))
# What people write for a key, though it is not spelt like it.
_OTHER_WORDS = {
    "cache_dir": "directory",
    "path": "directory",
    "size": "max_size",
    "url": "remote",
    "remote_url": "remote",
    "read_only": "remote_read_only",
    "timeout": "remote_timeout",
    "token": "remote_token",
    "password": "remote_token",
    "public_key": "trusted_keys",
    "job_name": "job",
    "tags": "labels",
}
# The keys whose value may be a list.
_LISTS = ("bundles", "adapters", "trusted_keys", "labels")
_FAULTS_NAMED = 5
# Of one value in a config file.
_MAX_CHARACTERS = 4096
# Of a URL: the options that hold a secret, or name a file of them. A list of authorities is no secret.
_SECRET_OPTION = r"(?!ssl_ca_).*(?:pass|token|secret|user|key|cred|sas|sig|file|cert(?!_reqs)|service_account)"


def environment() -> tuple[object, ...]:
    """Returns all that the settings of a cache with no arguments depend on, but for the text of the config file."""
    return (*map(os.environ.get, _VARIABLES), *whereabouts())


def read_settings(**arguments: object) -> Settings:
    """Reads every setting. A bad argument raises ArgumentError; any other bad value is listed under `problems`."""
    config, problems, notices = find_config(), list[str](), list[str]()
    in_file, config_fault = {}, ""
    try:
        in_file = _values_in(config) if config else {}
    except ArgumentError as error:
        assert config
        message = f"the config file {config.path} is refused: {error}"
        if config.is_foreign and not config.is_named:
            # A stranger's file in a folder above must not be able to stop a job.
            notices.append(f"{message}. {CONFIG_VARIABLE}=none silences this.")
        else:
            problems.append(config_fault := message)
    has_bad_key = bool(config and config.mentions_keys)
    chosen: dict[str, Any] = {}
    origins = {}
    for name, setting in SETTINGS.items():
        chosen[name], origins[name] = setting.default, "default"
        if arguments.get(name) is not None:
            try:
                chosen[name], origins[name] = setting.parse(arguments[name]), "argument"
            except ArgumentError as error:
                raise ArgumentError(f"{name}: {error}") from None
            continue
        if (text := os.environ.get(setting.variable)) and units.tidy(text):
            try:
                chosen[name], origins[name] = setting.parse(_as_typed(setting, text)), "environment"
                continue
            except ArgumentError as error:
                problems.append(f"{setting.variable}: {error}")
                has_bad_key = has_bad_key or name in _KEYS
        if name in in_file:
            chosen[name], origins[name] = in_file[name], "file"
    if config_fault:
        chosen |= {"remote": None, "bundles": ()}
        origins |= {"remote": "default", "bundles": "default"}
    if config and not config.is_named and origins["remote"] == "file" and chosen["remote"]:
        notices += _withhold_credentials(chosen, origins, config.path)
    chosen["bundles"] = tuple(path for given in chosen["bundles"] for path in _bundles_in_setting(given, notices))
    keys = Keys(chosen["signing_key"], chosen["private_key"], chosen["trusted_keys"])
    # A mistyped key must not turn the checks off.
    chosen["signing_key"] = keys if any(keys) or has_bad_key or _has_misspelt_key() else None
    path = config.path if config and not (config.fault or config_fault) else None
    return Settings(
        **chosen,
        origins=origins,
        problems=tuple(problems),
        notices=tuple(notices),
        config_file=path,
        config_fault=config_fault,
    )


def all_notices(settings: Settings) -> list[str]:
    """Lists what is set and ignored: the settings' own notices, and misspelt variables."""
    notices = list(settings.notices)
    for name, meant in _misspelt_variables().items():
        lacks_key = meant in _KEY_VARIABLES and not any(settings.signing_key or ())
        effect = "so no entry of a remote or a bundle is trusted" if lacks_key else "and is ignored"
        notices.append(f"{name} is not a setting, {effect}; did you mean {meant}?")
    return notices


def _misspelt_variables() -> dict[str, str]:
    if not (unknown := [name for name in os.environ if name[:1] in "Kk" and name not in _VARIABLES + _OTHER_VARIABLES]):
        return {}
    names = {name: name for name in SETTINGS} | _OTHER_WORDS
    by_argument = {word: SETTINGS[name].variable for word, name in names.items()}
    return spelling.misspelt_variables(unknown, by_argument, _OTHER_VARIABLES)


def _has_misspelt_key() -> bool:
    return any(meant in _KEY_VARIABLES for meant in _misspelt_variables().values())


def _withhold_credentials(chosen: dict[str, Any], origins: dict[str, str], path: str) -> list[str]:
    """Keeps the environment's credentials from a remote that only a found file names, and says what that changes.

    Otherwise any checkout that a job runs in could have them sent to it.
    """
    remote, way_out = chosen["remote"], f"set KERNELCACHE_REMOTE, or name the file in {CONFIG_VARIABLE}."
    # A cloud's client finds its credentials by itself, and sends them to the host that these options pick.
    if remote.scheme in ("s3", "gs", "az") and any(_picks_a_host(*option) for option in remote.options):
        chosen["remote"], origins["remote"] = None, "default"
        return [
            f"{remote} is not used, as only {path} names the host that would get the cloud's credentials; {way_out}"
        ]
    if origins["remote_token"] == "environment":
        chosen["remote_token"], origins["remote_token"] = None, "default"
        return [f"KERNELCACHE_REMOTE_TOKEN is not sent to {remote}, which only {path} names; {way_out}"]
    return []


def _picks_a_host(option: str, text: Secret) -> bool:
    return not (option == "region" and re.fullmatch(rb"[a-z0-9-]+", text.value))


def _as_typed(setting: Setting, text: str) -> str:
    """Tidies a variable. A secret is left to its parser, so that one text is one key wherever it is given."""
    return text if setting.parse is units.parse_secret else units.tidy(text)


def _values_in(config: ConfigFile) -> dict[str, object]:
    """Returns all of a file's values, parsed, by the names of their settings. Any fault raises ArgumentError."""
    if config.fault:
        raise ArgumentError(config.fault)
    values: dict[str, object] = {}
    faults = []
    for key, value in config.values:
        name = re.sub(r"[\s-]", "_", key.strip().lower())
        if name in _NOT_IN_A_FILE or name not in SETTINGS:
            faults.append(f"{key[:100]} is not a key; {_advice_on(name)}")
        elif name in values:
            faults.append(f"{name} is set twice")
        else:
            try:
                values[name] = _from_file(name, value, config.path)
            except ArgumentError as error:
                faults.append(f"{name}: {error}")
        if len(faults) == _FAULTS_NAMED:
            break
    if faults:
        raise ArgumentError("; ".join(faults).replace("?; ", "? Also, "))
    return values


def _advice_on(unknown: str) -> str:
    """Names the key that is nearest to one that a config file cannot have."""
    spellings = {setting.variable.removeprefix("KERNELCACHE_").lower(): name for name, setting in SETTINGS.items()}
    spellings |= {name: name for name in SETTINGS}
    word = unknown.removeprefix("kernelcache_")
    if (meant := spelling.closest(word, spellings | _OTHER_WORDS)) in _SECRETS:
        return f"a config file holds no secrets; set {SETTINGS[meant].variable}"
    if meant == "auto":
        return "Python starts before any config file is read; set KERNELCACHE_AUTO"
    if meant:
        return f"did you mean {meant}?"
    keys = {each: name for each, name in spellings.items() if name not in _NOT_IN_A_FILE}
    listed = ", ".join(sorted(set(keys.values())))
    return f"the nearest is {spelling.closest(word, keys, likeness=0)} (the keys are {listed})"


def _from_file(name: str, value: object, path: str) -> object:
    """Parses a config file's value. A relative path starts at the file's folder."""

    def anchored(given: object) -> object:
        if not isinstance(given, str) or not (text := units.tidy(given)):
            return given
        if text.startswith("$"):
            raise ArgumentError(f"a variable is not expanded here; set {SETTINGS[name].variable} instead")
        return os.path.join(os.path.dirname(path), os.path.expanduser(text))

    items = value if isinstance(value, list) and name in _LISTS else [value]
    for each in value.values() if isinstance(value, dict) and name == "labels" else items:
        _check_plain(each)
    if name == "directory" or (name == "remote" and not re.match(r"(?i)[^/]*[:@]|\s*(none|off)\s*$", str(value))):
        value = anchored(value)
    elif name == "bundles":
        listed = value.split(os.pathsep) if isinstance(value, str) else value if isinstance(value, list) else [value]
        value = [anchored(each) for each in listed if units.tidy(each)]
    elif name == "adapters" and isinstance(value, list):
        value = ",".join(map(str, value)) or "none"
    elif name == "labels" and isinstance(value, list):
        value = ",".join(map(str, value))
    parsed = SETTINGS[name].parse(value)
    if isinstance(parsed, Address):
        has_secret_option = any(re.match(_SECRET_OPTION, option) for option, _ in parsed.options)
        if parsed.user or parsed.password or has_secret_option:
            raise ArgumentError("a config file holds no secrets, and names no file of them; set KERNELCACHE_REMOTE")
    return parsed


def _check_plain(value: object) -> None:
    if not isinstance(value, str | int | float):
        raise ArgumentError("it must be text, a number, true or false")
    if isinstance(value, int) and value.bit_length() > 64:
        raise ArgumentError("the number has too many digits")
    if isinstance(value, str) and len(value) > _MAX_CHARACTERS:
        raise ArgumentError(f"it is over the limit of {_MAX_CHARACTERS:,} characters")
    if isinstance(value, str) and "\0" in value:
        raise ArgumentError("it holds a NUL character")


def _bundles_in_setting(path: str, notices: list[str]) -> list[str]:
    if not (found := bundles_at(path)):
        notices.append(f"the folder {path} has no .kcb file; see KERNELCACHE_BUNDLES.")
    return found


def bundles_at(path: str) -> list[str]:
    """Lists the bundles in a folder. Any other path stands for itself."""
    with suppress(OSError):
        # Hidden files are drafts, or the ._ files that macOS adds to an archive.
        names = sorted(name for name in os.listdir(path) if name.lower().endswith(".kcb") and name[0] != ".")
        return [os.path.join(path, name) for name in names]
    return [path]
