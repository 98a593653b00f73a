"""push, pull and serve."""

import os
import sys
from collections.abc import Callable

import click

from kernelcache.cli import output
from kernelcache.cli.options import FILE, SIZE, TEXT, USUAL_REMOTE, filter_options, open_cache, open_remote
from kernelcache.entries.selection import Filter
from kernelcache.errors import ArgumentError
from kernelcache.support.units import Secret, counted, parse_secret, tidy
from kernelcache.workflows.needs import with_needs
from kernelcache.workflows.transfer import DEFAULT_JOBS, Copied

_jobs_option = click.option(
    "-j", "--jobs", type=click.IntRange(1, 256), default=DEFAULT_JOBS, show_default=True, help="Transfers at a time."
)
_IDS_SHOWN = 5


@click.command()
@click.argument("destination", metavar="[REMOTE]", default=USUAL_REMOTE)
@filter_options
@_jobs_option
def push(destination: str, wanted: Filter, jobs: int) -> None:
    """Copy entries from the store to a remote: this one, or else KERNELCACHE_REMOTE."""
    remote, store = open_remote(destination, jobs), open_cache().store
    ids, warning = with_needs(wanted.select(store.rows()), store)
    if warning:
        output.line(warning, err=True)
    report_copies(remote.push(store, ids), lambda amount: f"Pushed {amount} to {remote.place}")


@click.command()
@click.argument("remote", metavar="[REMOTE]", default=USUAL_REMOTE)
@filter_options
@_jobs_option
def pull(remote: str, wanted: Filter, jobs: int) -> None:
    """Copy entries to the store from a remote: this one, or else KERNELCACHE_REMOTE."""
    source = open_remote(remote, jobs)
    report_copies(source.pull(open_cache().store, wanted), lambda amount: f"Pulled {amount} from {source.place}")


def report_copies(result: Copied, did: Callable[[str], str]) -> None:
    """Prints what a transfer did, and exits: with 1 if any entry failed."""
    by_cause: dict[str, list[str]] = {}
    for entry_id, cause in result.failed:
        by_cause.setdefault(cause, []).append(entry_id[:8])
    for cause, ids in by_cause.items():
        more = f" and {len(ids) - _IDS_SHOWN:,} more" if len(ids) > _IDS_SHOWN else ""
        output.line(f"Not copied: {', '.join(ids[:_IDS_SHOWN])}{more}: {cause}.", err=True)
    failed = f", {len(result.failed):,} failed" if result.failed else ""
    output.line(f"{did(counted(result.copied, 'entry'))}; {result.present:,} already there{failed}.")
    sys.exit(1 if result.failed else 0)


@click.command()
@click.option("--host", type=TEXT, default="127.0.0.1", show_default=True, help="Any but loopback needs a token.")
@click.option("--port", type=click.IntRange(0, 65535), default=8750, show_default=True, help="0 picks a free one.")
@click.option("--token", help="Allows everything. KERNELCACHE_SERVE_TOKEN keeps it out of `ps`.")
@click.option("--read-token", help="Allows lookups, the page and the metrics. Also KERNELCACHE_SERVE_READ_TOKEN.")
@click.option("--max-upload", type=SIZE, default="64MB", show_default=True, help="The largest entry that it takes.")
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
    """Serve the store as a remote, with a page and metrics."""
    settings, store = open_cache()
    if store.folder.network:
        raise ArgumentError(f"{store.folder.moved_because}; name a folder on a local disk with --dir")
    try:
        from kernelcache.server.access import Tokens
        from kernelcache.server.app import make_app
        from kernelcache.server.listening import listen
    except ImportError as error:
        raise click.ClickException(f"serve needs `pip install 'kernelcache[serve]'` ({error})") from None
    tokens = Tokens(_token(token, "TOKEN"), _token(read_token, "READ_TOKEN"))
    if tokens.write and tokens.write == tokens.read:
        raise ArgumentError("the read-only token must differ from the token")
    app = make_app(store, settings, tokens, max_upload)
    listen(app, host, port, any(tokens), tls_cert, tls_key, lambda url: output.line(f"Serving {store.place} at {url}"))


def _token(given: str | None, name: str) -> Secret | None:
    variable = f"KERNELCACHE_SERVE_{name}"
    if given is None:
        return parse_secret(os.environ[variable]) if tidy(os.environ.get(variable, "")) else None
    if not tidy(given):
        raise ArgumentError(f"--{name.lower().replace('_', '-')} is empty")
    return parse_secret(given)
