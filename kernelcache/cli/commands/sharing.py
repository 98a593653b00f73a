"""push, pull, serve and keygen."""

import os
import re
import shlex
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import click

from kernelcache.cli.formatting import output
from kernelcache.cli.options import (
    FILE,
    JOB,
    SIZE,
    TEXT,
    USUAL_REMOTE,
    filter_options,
    json_option,
    open_cache,
    open_remote,
)
from kernelcache.entries.selection import Filter
from kernelcache.entries.signing import new_key_pair, public_key_of
from kernelcache.errors import ArgumentError
from kernelcache.support.imports import late
from kernelcache.support.units import Secret, counted, parse_secret, tidy
from kernelcache.workflows.sharing.needs import selected, with_needs
from kernelcache.workflows.sharing.transfer import DEFAULT_JOBS, Copied

if TYPE_CHECKING:
    from kernelcache.workflows.sharing import job_transfer
else:
    job_transfer = late("kernelcache.workflows.sharing.job_transfer")

_jobs_option = click.option(
    "-j",
    "--jobs",
    type=click.IntRange(1, 256),
    help=f"Transfers at a time [default: {DEFAULT_JOBS}; more for pull --job].",
)
_IDS_SHOWN = 5


@click.command()
@click.argument("destination", metavar="[REMOTE]", default=USUAL_REMOTE)
@filter_options
@_jobs_option
@click.option("--job", type=JOB, help="Also list them as used by this job, so that its first run prefetches them.")
@click.option("--repair", is_flag=True, help="Download and check what is there too, and replace what is damaged.")
def push(destination: str, wanted: Filter, jobs: int | None, job: str | None, repair: bool) -> None:
    """Copy entries to a remote that lacks them.

    Without REMOTE, it uses KERNELCACHE_REMOTE.
    """
    remote, store = open_remote(destination, jobs or DEFAULT_JOBS), open_cache().store
    rows = selected(wanted, store.rows())
    ids, warning = with_needs(rows, store)
    if warning:
        output.line(warning, err=True)
    pushed = remote.push(store, ids, repair=repair)
    if job and rows:
        machines = job_transfer.list_as_used(remote.client, job, rows, store)
        output.line(f"Listed them for the job {job} on {', '.join(machines)}.")
    report_copies(pushed, lambda amount: f"Pushed {amount} to {remote.place}")


@click.command()
@click.argument("remote", metavar="[REMOTE]", default=USUAL_REMOTE)
@filter_options
@_jobs_option
@click.option("--job", type=JOB, help="Only what the last runs of this job used on this kind of machine.")
def pull(remote: str, wanted: Filter, jobs: int | None, job: str | None) -> None:
    """Copy entries from a remote to the store.

    Without REMOTE, it uses KERNELCACHE_REMOTE.
    """
    settings, store = open_cache()
    if job is None:
        source = open_remote(remote, jobs or DEFAULT_JOBS)
        pulled = source.pull(store, wanted)
    else:
        if wanted != Filter(targets=wanted.targets):
            raise ArgumentError("of the filters, only --target goes with --job")
        source = open_remote(remote, jobs or job_transfer.PARALLEL_FETCHES)
        ids = job_transfer.ids_to_pull(source.client, job, wanted.targets, settings)
        if ids is None:
            # This is no failure, or a job's first run could never start.
            output.line(f"{source.place} has no list that this machine can use for the job {job}.", err=True)
        pulled = source.pull_ids(store, ids or [])
    report_copies(pulled, lambda amount: f"Pulled {amount} from {source.place}")


def report_copies(result: Copied, did: Callable[[str], str], verb: str = "copied") -> None:
    """Prints what a transfer did, and exits: with 1 if any entry failed."""
    by_cause: dict[str, list[str]] = {}
    for entry_id, cause in result.failed:
        by_cause.setdefault(cause, []).append(entry_id[:8])
    for cause, ids in by_cause.items():
        more = f" and {len(ids) - _IDS_SHOWN:,} more" if len(ids) > _IDS_SHOWN else ""
        output.line(f"Not {verb}: {', '.join(ids[:_IDS_SHOWN])}{more}: {cause}.", err=True)
    failed = f", {len(result.failed):,} failed" if result.failed else ""
    revoked = f", {result.revoked:,} left out as revoked" if result.revoked else ""
    output.line(f"{did(counted(result.copied, 'entry'))}; {result.present:,} already there{revoked}{failed}.")
    sys.exit(1 if result.failed else 0)


@click.command()
@click.option("--host", type=TEXT, default="127.0.0.1", show_default=True, help="0.0.0.0 serves other machines.")
@click.option("--port", type=click.IntRange(0, 65535), default=8750, show_default=True, help="0 picks a free one.")
@click.option("--token", help="Allows everything. KERNELCACHE_SERVE_TOKEN keeps it out of `ps`. [default: its own]")
@click.option("--read-token", help="Allows lookups, the page and the metrics. Also KERNELCACHE_SERVE_READ_TOKEN.")
@click.option(
    "--max-upload",
    type=SIZE,
    default="10GB",
    show_default=True,
    help="The largest entry that it takes.",
)
@click.option("--tls-cert", type=FILE, help="Serve HTTPS with this PEM certificate chain.")
@click.option("--tls-key", type=FILE, help="Its private key, unless that is in the same file.")
def serve(
    host: str,
    port: int,
    token: str | None,
    read_token: str | None,
    max_upload: int,
    tls_cert: str | None,
    tls_key: str | None,
) -> None:
    """Serve the store as a remote, with a page and metrics.

    Every client needs a token. If none is set, the service makes one, keeps it, and says how to use it.
    """
    settings, store = open_cache()
    if store.folder.network:
        raise ArgumentError(f"{store.folder.moved_because}; name a folder on a local disk with --dir")
    try:
        from kernelcache.server.access import Tokens
        from kernelcache.server.app import make_app
        from kernelcache.server.listening import listen
        from kernelcache.server.own_token import own_token
    except ImportError as error:
        raise click.ClickException(f"serve needs `pip install 'kernelcache[serve]'` ({error})") from None
    tokens = Tokens(_token(token, "TOKEN"), _token(read_token, "READ_TOKEN"))
    if tokens.write and tokens.write == tokens.read:
        raise ArgumentError("the read-only token must differ from the token")
    kept_in = None
    if not any(tokens):
        made, kept_in = own_token(store.folder)
        tokens = Tokens(made, None)

    def announce(url: str) -> None:
        output.line(f"Serving {store.place} at {url}")
        if kept_in:
            _say_how_to_use(url, made, kept_in)

    listen(make_app(store, settings, tokens, max_upload), host, port, tls_cert, tls_key, announce)


def _say_how_to_use(url: str, token: Secret, path: str) -> None:
    # Other users can often read a log, so only a terminal is shown the token itself.
    shown = token.value.decode() if sys.stdout.isatty() else None
    url = re.sub(r"//(0\.0\.0\.0|\[::\]|):", f"//{os.uname().nodename}:", url)
    value = shlex.quote(shown) if shown else f'"$(cat {shlex.quote(path)})"'
    output.line(f"No token was set, so it uses its own, which it keeps in {path}")
    output.line(f"  In a job:      export KERNELCACHE_REMOTE={shlex.quote(url)} KERNELCACHE_REMOTE_TOKEN={value}")
    output.line(f"  In a browser:  open {url} and give any user name, with {shown or 'the token'} as the password")


@click.command()
@click.option("--public", is_flag=True, help="Print the public key of KERNELCACHE_PRIVATE_KEY instead.")
@json_option
def keygen(public: bool, as_json: bool) -> None:
    """Print a new Ed25519 key pair for signing.

    The private key is for whoever signs, and the public key for every node.
    """
    if public:
        if (private := open_cache().settings.private_key) is None:
            raise ArgumentError("--public needs KERNELCACHE_PRIVATE_KEY")
        private_key, public_key = None, public_key_of(private)
    else:
        private_key, public_key = new_key_pair()
    if as_json:
        output.as_json({"private_key": private_key, "public_key": public_key})
        return
    if private_key:
        click.echo(f"KERNELCACHE_PRIVATE_KEY={private_key}")
    click.echo(f"KERNELCACHE_TRUSTED_KEYS={public_key}")


def _token(given: str | None, name: str) -> Secret | None:
    variable = f"KERNELCACHE_SERVE_{name}"
    if given is None:
        return parse_secret(os.environ[variable]) if tidy(os.environ.get(variable, "")) else None
    if not tidy(given):
        raise ArgumentError(f"--{name.lower().replace('_', '-')} is empty")
    return parse_secret(given)
