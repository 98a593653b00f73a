"""The `kernelcache` command. Exit status: 0 fine, 1 the job failed or found damage, 2 wrong usage."""

import errno
from typing import Any

import click

from kernelcache import __version__
from kernelcache.cache.connection import DamagedStore
from kernelcache.cache.log import printable
from kernelcache.cli import browse, demo, doctor, stats, upkeep
from kernelcache.cli.options import FOLDER
from kernelcache.errors import ArgumentError, KernelCacheError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (KernelCacheError, OSError) as error:
            if getattr(error, "errno", None) == errno.EPIPE:
                raise
            advice = "; `kernelcache verify --fix` starts a new one" if isinstance(error, DamagedStore) else ""
            failure = click.UsageError if isinstance(error, ArgumentError) else click.ClickException
            raise failure("\n".join(map(printable, f"{error}{advice}".split("\n")))) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--dir", "directory", type=FOLDER, help="The cache folder, in place of KERNELCACHE_DIR.")
@click.version_option(__version__, prog_name="kernelcache")
def main(directory: str | None) -> None:
    """Inspect and look after a cache of compiled kernels."""


for _command in (
    *(demo.demo, doctor.doctor, stats.stats, browse.ls, browse.show, browse.why),
    *(upkeep.verify, upkeep.prune, upkeep.rm, upkeep.clear),
):
    main.add_command(_command)
