"""Options that several commands share, and the cache that they name."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from kernelcache.cli.formatting import output
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.pin_parts import parse_name
from kernelcache.entries.selection import Filter, NoSuchEntry
from kernelcache.errors import ArgumentError
from kernelcache.events.counters import RUN_VARIABLE
from kernelcache.settings.address import Address, parse_address
from kernelcache.settings.folder import choose_folder
from kernelcache.settings.labels import parse_job
from kernelcache.settings.settings import Settings, all_notices, read_settings
from kernelcache.storage.bundle_set import BundleSet
from kernelcache.storage.local.opening import store_in
from kernelcache.storage.local.store import Store
from kernelcache.support import units
from kernelcache.support.imports import late
from kernelcache.workflows.queries import filter_of
from kernelcache.workflows.sharing.transfer import DEFAULT_JOBS, RemoteEntries

if TYPE_CHECKING:
    from kernelcache.entries.revoked import Revoked
    from kernelcache.storage.local import revoked
    from kernelcache.storage.remote import revocation_log
    from kernelcache.storage.remote.pins import Pin
    from kernelcache.workflows.sharing import pinning
else:
    revoked = late("kernelcache.storage.local.revoked")
    revocation_log = late("kernelcache.storage.remote.revocation_log")
    pinning = late("kernelcache.workflows.sharing.pinning")

# Stands for the remote that a job would use. Nobody can type it.
USUAL_REMOTE = "\0"


class _Parsed(click.ParamType):  # type: ignore[type-arg]
    def __init__(self, name: str, parse: Callable[[object], object]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> object:
        try:
            return self._parse(value)
        except ArgumentError as error:
            self.fail(str(error), param, ctx)

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[Any]:
        # An option that takes a bundle also takes a folder, which the shell offers among files.
        is_path = self.name in ("file", "folder")
        return click.Path(file_okay=self.name == "file").shell_complete(ctx, param, incomplete) if is_path else []


def _parse_file(value: object) -> str:
    # What `-o $UNSET -- COMMAND` comes to.
    if value == "--":
        raise ArgumentError("a file name is missing before --")
    return units.parse_path(value)


def _note_directory(context: click.Context, _: click.Parameter, path: str | None) -> None:
    if path is None:
        return
    # It may stand both before and after the command.
    if context.meta.get("directory", path) != path and not context.resilient_parsing:
        warn_of_repeat("--dir")
    context.meta["directory"] = path


def warn_of_repeat(option: str) -> None:
    """Says that an option that takes one value was given several."""
    output.line(f"kernelcache: {option} is given more than once, and only the last counts", err=True)


JOB = _Parsed("name", parse_job)
PIN_NAME = _Parsed("name", parse_name)
DURATION = _Parsed("time", units.parse_wait)
SIZE = _Parsed("size", units.parse_size)
AGE = _Parsed("age", units.parse_age)
FOLDER = _Parsed("folder", units.parse_path)
FILE = _Parsed("file", _parse_file)
TEXT = _Parsed("text", units.tidy)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
all_option = click.option("--all", "with_memos", is_flag=True, help="Include memos, which are hidden by default.")
directory_option = click.option(
    "--dir",
    type=FOLDER,
    expose_value=False,
    callback=_note_directory,
    help="The cache folder, in place of KERNELCACHE_DIR.",
)


def bundle_option(purpose: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Makes a --bundle option, which is passed on as `bundles`."""
    return click.option(
        "--bundle", "bundles", type=FILE, multiple=True, help=f"{purpose} It may be repeated, or be a folder of them."
    )


def remote_option(purpose: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Makes a --remote option that may name a remote."""
    text = f"{purpose}: this one, or else KERNELCACHE_REMOTE."
    return click.option("--remote", is_flag=False, flag_value=USUAL_REMOTE, metavar="[REMOTE]", help=text)


def remote_flag(purpose: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Makes a --remote flag, for a command whose first argument `remote_option` would take for its own."""
    return click.option("--remote", is_flag=True, help=purpose)


class Opened(NamedTuple):
    """The settings, and the store that they name."""

    settings: Settings
    store: Store


def chosen_settings() -> Settings:
    """Reads the settings, with --dir if it was given."""
    return read_settings(directory=click.get_current_context().meta.get("directory"))


def open_cache() -> Opened:
    """Opens the store, even with KERNELCACHE_DISABLE, which only stops jobs. A bad setting raises ArgumentError."""
    settings = chosen_settings()
    if settings.problems:
        raise ArgumentError("\n".join(settings.problems))
    context = click.get_current_context()
    if not context.meta.get("has_given_notices") and RUN_VARIABLE not in os.environ:
        context.meta["has_given_notices"] = True
        for notice in all_notices(settings):
            output.line(f"kernelcache: {notice}", err=True)
    return Opened(settings, store_in(choose_folder(settings.directory)))


def open_entries(bundles: Sequence[str]) -> Store | BundleSet:
    """Opens the store, or else some bundles. Those are only looked at, so their signatures are not checked."""
    return BundleSet(bundles) if bundles else open_cache().store


def open_remote(text: str = USUAL_REMOTE, jobs: int = DEFAULT_JOBS) -> RemoteEntries:
    """Opens the remote that was named, or else the one that a job would use."""
    settings, store = open_cache()
    address = settings.remote or store.folder.network if text == USUAL_REMOTE else parse_address(text)
    if address is None:
        raise ArgumentError("no remote is named; give one, or set KERNELCACHE_REMOTE")
    return RemoteEntries(address, settings, output.progress, jobs)


def open_remotes() -> list[RemoteEntries]:
    """Opens each remote that a job would use."""
    settings, store = open_cache()
    return [RemoteEntries(address, settings, output.progress) for address in store.folder.remotes(settings.remote)]


def open_pins(remote: str | None, *, to_change: bool = False) -> "pinning.PinPlace":
    """Opens where pins and jobs' lists are: the remote that was named, or that a job would use, or else the store."""
    settings, store = open_cache()
    if remote is None and (settings.remote or store.folder.network):
        remote = USUAL_REMOTE
    shared = None if remote is None else open_remote(remote)
    if shared:
        shared.check_exists()
        if to_change:
            shared.check_writable()
    return pinning.PinPlace(shared, store, settings)


def pin_named(name: str, place: "pinning.PinPlace") -> "Pin":
    """Returns a pin, or raises NoSuchEntry."""
    if (found := place.pins.named(name)) is None:
        raise NoSuchEntry(f"{place.place} has no pin {name}; `kernelcache pins` lists them")
    return found


def revoked_builds(place: Store | BundleSet | RemoteEntries) -> "Revoked":
    """Returns what this machine knows to be revoked, and what a remote that is being looked at says."""
    settings = chosen_settings()
    listed = revocation_log.read(place.client) if isinstance(place, RemoteEntries) else ()
    return revoked.in_folder(choose_folder(settings.directory), settings.signing_key, listed)


def network_folder() -> RemoteEntries | None:
    """Opens KERNELCACHE_DIR as a remote, if it is on a network file system and may be changed."""
    settings, store = open_cache()
    address: Address | None = None if settings.remote_read_only else store.folder.network
    return address and RemoteEntries(address, settings, output.progress)


def note_if_on_network() -> None:
    """Says so if the store is only this node's part of the cache folder."""
    folder = open_cache().store.folder
    if folder.network:
        output.line(f"This is this node's store. For all of {folder.network}, use --remote or `pull`.", err=True)


def _rows_in_named_place(options: Mapping[str, Any]) -> Iterable[IndexRow]:
    remote = options.get("remote")
    return (open_remote(remote) if remote else open_entries(options.get("bundles", ()))).rows()


def filter_options(
    command: Callable[..., None], rows: Callable[[Mapping[str, Any]], Iterable[IndexRow]] = _rows_in_named_place
) -> Callable[..., None]:
    """Adds the options that pick entries, and passes them on as `wanted`. One that is repeated matches more.

    `rows` lists, from the other options, the entries that the command acts on. A target of one's own must be there.
    """

    @click.option("--name", "names", type=TEXT, multiple=True, help="Entries with this name; * and ? are wildcards.")
    @click.option("--target", "targets", multiple=True, help="Such as sm_90, 8.0, H100, cuda or cpu, or a list.")
    @click.option("--toolchain", "toolchains", type=TEXT, multiple=True, help="Entries whose toolchain has this in it.")
    @click.option("--origin", "origins", type=TEXT, multiple=True, help="Entries that this compiled, such as triton.")
    @click.option("--older-than", type=AGE, help="Entries last used at least this long ago, such as 30d.")
    @click.option("--newer-than", type=AGE, help="Entries last used more recently than this.")
    @functools.wraps(command)
    def with_filter(**options: Any) -> None:
        fields = {name: options.pop(name) for name in Filter._fields}
        for name in ("name", "toolchain", "origin"):
            # An unset shell variable must not turn into "every entry".
            if "" in fields[f"{name}s"]:
                raise click.BadParameter("it is empty", param_hint=f"--{name}")
        command(wanted=filter_of(fields, lambda: rows(options)), **options)

    return with_filter
