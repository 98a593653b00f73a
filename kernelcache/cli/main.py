"""The `kernelcache` command. Exit status: 0 fine, 1 the job failed or found damage, 2 wrong usage."""

import errno
import os
import re
import signal
import sys
from typing import Any

import click

from kernelcache import __version__
from kernelcache.cli import bundles, demo, doctor, ls, sharing, show, stats, upkeep, why
from kernelcache.cli.options import directory_option
from kernelcache.cli.run import run
from kernelcache.errors import ArgumentError, KernelCacheError
from kernelcache.storage.local.connection import DamagedStore
from kernelcache.support.log import printable


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            hidden = _without_credentials(error.format_message())
            if hidden == error.format_message():
                raise
            raise click.UsageError(hidden, error.ctx) from None
        except (KernelCacheError, OSError) as error:
            if getattr(error, "errno", None) == errno.EPIPE:
                # As a program that SIGPIPE has ended, and with nothing left to flush at exit.
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
                sys.exit(128 + signal.SIGPIPE)
            advice = "; `kernelcache verify --fix` starts a new one" if isinstance(error, DamagedStore) else ""
            failure = click.UsageError if isinstance(error, ArgumentError) else click.ClickException
            raise failure("\n".join(map(printable, _without_credentials(f"{error}{advice}").split("\n")))) from None


def _without_credentials(message: str) -> str:
    """An error quotes an argument that is out of place, which may be a remote's URL."""
    return re.sub(r"(?<=\w:/)(/?)\S*@|(?<=password=)[^&\s)]*", lambda match: match[1] or "", message)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@directory_option
@click.version_option(__version__, prog_name="kernelcache")
def main() -> None:
    """Inspect and look after a cache of compiled kernels."""


for _command in (
    *(demo.demo, doctor.doctor, stats.stats, ls.ls, show.show, why.why),
    *(upkeep.verify, upkeep.prune, upkeep.rm, upkeep.clear, run),
    *(bundles.prewarm, bundles.export, bundles.import_, sharing.push, sharing.pull, sharing.serve),
    sharing.keygen,
):
    main.add_command(_command if _command is demo.demo else directory_option(_command))
