"""run."""

import click

from kernelcache.cli.commands.running import run_and_end
from kernelcache.cli.options import FILE, JOB, open_cache
from kernelcache.storage.bundle import check_destination


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--report", "report_path", type=FILE, help="Write the run's report to this file, as JSON.")
@click.option("--job", type=JOB, help="The job's name in reports [default: KERNELCACHE_JOB, or its script's].")
@click.option(
    "--require-warm", is_flag=True, help="Exit with 1 if anything missed or was bypassed, or nothing was asked."
)
@click.option(
    "--verify", is_flag=True, help="Compile everything again, and exit with 1 if what would have hit differs."
)
@click.option("--record", type=FILE, help="Write every kernel that it used to this bundle, for prewarm --from.")
@click.argument("command", metavar="-- COMMAND...", shell_complete=click.Path().shell_complete, nargs=-1, required=True)
def run(
    report_path: str | None,
    job: str | None,
    require_warm: bool,
    verify: bool,
    record: str | None,
    command: tuple[str, ...],
) -> None:
    """Run a job with its kernels cached, and say what it compiled and why.

    The adapters are on in the command and in every Python that it starts.
    """
    if record:
        check_destination(record)
    if record and record == report_path:
        raise click.UsageError("--record and --report name the same file")
    run_and_end(command, open_cache().settings, job, report_path, record, require_warm=require_warm, verify=verify)
