"""doctor."""

import logging
import os
import shlex
import sys
import time
from collections.abc import Callable
from typing import Any

import click

from kernelcache import __version__
from kernelcache.cli.formatting import output
from kernelcache.cli.options import chosen_settings, json_option
from kernelcache.compilers.cc import toolchain as cpu_toolchain
from kernelcache.compilers.cc.levels import host_target
from kernelcache.compilers.nvrtc import toolchain as cuda_toolchain
from kernelcache.errors import BundleError, DamagedRecord, KernelCacheError
from kernelcache.integrations.auto_check import why_auto_fails
from kernelcache.integrations.checking import Checked, check_adapters
from kernelcache.integrations.registry import all_adapters, misspelt_names
from kernelcache.settings import mounts
from kernelcache.settings.address import FOLDER, Address
from kernelcache.settings.folder import Folder, can_write, choose_folder
from kernelcache.settings.settings import SETTINGS, Settings, all_notices
from kernelcache.storage.bundle import Bundle
from kernelcache.storage.local.connection import StoreFault
from kernelcache.storage.local.database import database_path
from kernelcache.storage.local.opening import store_in
from kernelcache.storage.remote.backend import Remote, RemoteFault
from kernelcache.storage.remote.circuit_breaker import CircuitBreaker
from kernelcache.storage.remote.pins import Pins
from kernelcache.support.gpu_profile import read_profile
from kernelcache.support.units import counted, format_seconds, format_size
from kernelcache.workflows.explaining.bundle_fit import Fit, fit_of, this_node
from kernelcache.workflows.sharing.remote_migration import old_layout_of

_AUTO_ADVICE = " if you set KERNELCACHE_AUTO=1"


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Check the settings, the bundles and this machine.

    It shows where each setting came from, the folder, the remote, the compilers, the GPU, the adapters, whether
    KERNELCACHE_AUTO would work, and which of each bundle's kernels can hit here.

    Exits with 1 if a setting is bad or the store, a bundle or the remote cannot be read.
    """
    settings = chosen_settings()
    folder = choose_folder(settings.directory)
    problems = list(settings.problems)
    try:
        count, size = store_in(folder).usage()
        contents = f"{counted(count, 'entry')}, {format_size(size)}"
    except StoreFault as fault:
        contents = "cannot be read"
        problems.append(str(fault))
    remotes, migrations, lapses = {}, [], []
    if cause := store_in(folder).unmoved_because:
        migrations.append(f"the entries of kernelcache 0.2 cannot be moved, and stay where they are: {cause}.")
    for address in folder.remotes(settings.remote):
        try:
            remotes[str(address)] = _reach(address, settings)
            migrations += _migration_due(address, settings)
            lapses += _pins_at_risk(address, settings)
        except RemoteFault as fault:
            remotes[str(address)] = "cannot be used"
            problems.append(str(fault))
    adapters = all_adapters()
    problems += misspelt_names(adapters)
    checked = check_adapters(adapters)
    if (auto_fault := why_auto_fails()) and settings.auto:
        problems.append(f"KERNELCACHE_AUTO is on, but {auto_fault}.")
    fits = _fits(settings, checked, problems) if settings.bundles else {}
    unusable = [path for path, fit in fits.items() if fit.kernels and not fit.usable]
    report: dict[str, Any] = {
        "version": __version__,
        "config_file": settings.config_file,
        "settings": {
            setting.variable: {"value": _shown(settings, name), "origin": settings.origins[name]}
            for name, setting in SETTINGS.items()
        },
        "store": {
            "folder": folder.path,
            "moved_because": folder.moved_because or None,
            "file_system": mounts.file_system(folder.path),
            "access": _access(folder),
            "contents": contents,
        },
        "remotes": remotes,
        "machine": {
            "cpu_target": _found(host_target),
            "c_compiler": _found(lambda: "{0.identity} at {0.command[0]}".format(cpu_toolchain.find(None))),
            "nvrtc": _found(lambda: "{0.identity} at {0.path}".format(cuda_toolchain.find(None))),
            "gpu": _found(lambda: "{0.name}, {0.target}".format(read_profile(0))),
            "auto": f"will not work: {auto_fault}" if auto_fault else f"works{'' if settings.auto else _AUTO_ADVICE}",
        },
        "adapters": {name: each._asdict() for name, each in checked.items()},
        "bundles": {path: fit._asdict() for path, fit in fits.items()},
        "warnings": [
            *all_notices(settings),
            *migrations,
            *lapses,
            *(f"no kernel of {path} can hit on this node." for path in unusable),
        ],
        "problems": problems,
    }
    if as_json:
        output.as_json(report)
    else:
        _print(report)
    sys.exit(1 if problems else 0)


def _fits(settings: Settings, adapters: dict[str, Checked], problems: list[str]) -> dict[str, Fit]:
    """Checks each bundle against this node, and adds those that cannot be read to `problems`."""
    fits, node = {}, this_node(settings, adapters)
    for path in settings.bundles:
        try:
            fits[path] = fit_of(Bundle(path, settings.signing_key), node)
        except BundleError as error:
            problems.append(str(error))
        except DamagedRecord as damage:
            problems.append(f"an entry of the bundle {path} is damaged: {damage}")
    return fits


def _print(report: dict[str, Any]) -> None:
    output.line(f"kernelcache {report['version']}")
    output.heading("Settings")
    settings = [(f"  {name}", each["value"], f"({each['origin']})") for name, each in report["settings"].items()]
    output.table(None, settings)
    output.line(f"  config file: {report['config_file'] or 'none'}")
    for section in ("store", "machine"):
        output.heading(section.capitalize())
        output.table(None, [("  " + name.replace("_", " "), text) for name, text in report[section].items() if text])
    output.heading("Adapters")
    output.table(None, [_adapters_row(name, **each) for name, each in report["adapters"].items()])
    if report["remotes"]:
        output.heading("Remotes")
        output.table(None, [("  " + place, state) for place, state in report["remotes"].items()])
    if report["bundles"]:
        output.heading("Bundles")
    for path, fit in report["bundles"].items():
        output.line(f"  {path}: {fit['usable']:,} of {counted(fit['kernels'], 'kernel')} can hit here")
        for cause, count in fit["obstacles"].items():
            output.line(f"    {count:,} {cause}")
    for section in ("warnings", "problems"):
        if report[section]:
            output.heading(section.capitalize())
            output.lines("\n".join(report[section]), indent="  ")


def _adapters_row(name: str, version: str | None, state: str, **_: object) -> tuple[str, str, str]:
    # A list of several libraries' versions would push every row's state to the right.
    if version and "," in version:
        return f"  {name}", "", f"{state} ({version})"
    return f"  {name}", version or "-", state


def _shown(settings: Settings, name: str) -> str:
    value = getattr(settings, name)
    if name == "signing_key":
        # That field holds the other keys too.
        value = value and value.shared
    if value is None or value in ((), {}):
        return "not set"
    if name == "labels":
        return ",".join(f"{key}={text}" for key, text in value.items())
    if name == "bundles":
        return os.pathsep.join(value)
    if isinstance(value, bool):
        return "on" if value else "off"
    if name in ("adapters", "trusted_keys"):
        return ",".join(value)
    if name in ("remote_timeout", "max_wait"):
        return f"{value:g} s"
    if name == "log":
        return str(logging.getLevelName(value)).lower()
    return format_size(value) if name == "max_size" else str(value)


def _reach(address: Address, settings: Settings) -> str:
    """Asks a remote as a job would, timeout and all."""
    breaker = CircuitBreaker(address.with_token(settings.remote_token), settings.remote_timeout)
    breaker.remote()
    started = time.perf_counter()
    breaker.in_time(lambda remote: remote.probe())
    if address.scheme == FOLDER and not settings.remote_read_only and not can_write(address.path):
        return "read-only: new kernels are not shared"
    if address.scheme == FOLDER and not os.path.isdir(address.path):
        return "does not exist yet"
    return f"answers in {format_seconds(time.perf_counter() - started)}"


def _migration_due(address: Address, settings: Settings) -> list[str]:
    """Returns a warning if a remote has records of kernelcache 0.2 under their old names, or may have."""
    if (old := old_layout_of(address.with_token(settings.remote_token))) is None:
        return []
    try:
        count = len(CircuitBreaker(old, settings.remote_timeout).in_time(lambda remote: remote.list()))
    except RemoteFault as fault:
        return [f"it is not known whether a migration is due, as {fault}."]
    command = "kernelcache migrate --remote" + ("" if address == settings.remote else f" {shlex.quote(str(address))}")
    warning = f"jobs do not find {counted(count, 'entry')} of kernelcache 0.2 in {address}; run `{command}`."
    return [warning] if count else []


def _pins_at_risk(address: Address, settings: Settings) -> list[str]:
    """Returns a warning for each pin of a remote that cannot be read, and if its server may evict pinned entries."""

    def look(remote: Remote) -> list[str]:
        found = (pins := Pins(remote)).all()
        warnings = [f"{fault}." for pin in found if (fault := pin.fault(pins.place))]
        cause = pins.why_they_may_go() if found else ""
        return [*warnings, f"{address} may not keep what is pinned: {cause}."] if cause else warnings

    try:
        return CircuitBreaker(address.with_token(settings.remote_token), settings.remote_timeout).in_time(look)
    except RemoteFault as fault:
        return [f"its pins are not checked, as {fault}."]


def _access(folder: Folder) -> str:
    database = database_path(folder)
    if not can_write(os.path.dirname(database)) or (os.path.exists(database) and not os.access(database, os.W_OK)):
        return "read-only: new kernels are not kept"
    if folder.is_full():
        return "the disk is full: new kernels may not be kept"
    if not store_in(folder).exists():
        return "will be made by the first compile"
    return "writable, " + (
        "private" if folder.private else "shared with its group" if folder.is_shared() else "not shared"
    )


def _found(look: Callable[[], str]) -> str:
    try:
        return look()
    except KernelCacheError as error:
        return f"none: {error}"
    # A broken install can raise anything at its import, and is what this command is for.
    except Exception as error:
        return f"none: {type(error).__name__}: {error}"
