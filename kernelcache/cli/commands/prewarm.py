"""prewarm."""

import sys
from typing import Any

import click
from click.core import ParameterSource

from kernelcache.cache.cache import cache_with
from kernelcache.cli.commands.prewarm_plan import PlanOptions, prewarm_plan
from kernelcache.cli.formatting import output
from kernelcache.cli.options import DURATION, FILE, TEXT, open_cache
from kernelcache.errors import PrewarmError
from kernelcache.workflows.prewarming.prewarm import MAX_GPUS, command_of, run_prewarm


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--target",
    "targets",
    multiple=True,
    help="Such as A100,H100 or sm_90 or '8.0;9.0a', or a file from `kernelcache profile`.",
)
@click.option(
    "--gpus",
    type=click.IntRange(0, MAX_GPUS),
    default=1,
    help="How many stand-in GPUs a CUDA build of torch finds. With 0 it finds the machine's own [default: 1].",
)
@click.option(
    "--time-limit",
    type=DURATION,
    help="End each run of the command after this long, such as 10m, and keep what it has compiled "
    "[default: once it has run on the stand-in for a minute with nothing new to compile].",
)
@click.option("-o", "--output", "path", type=FILE, help="Also write them to this bundle.")
@click.option(
    "--from",
    "from_bundles",
    type=FILE,
    multiple=True,
    help="Rebuild this recording, instead of running a command. It may be repeated.",
)
@click.option(
    "--import",
    "imports",
    multiple=True,
    metavar="MODULE",
    help="Rebuild the Triton kernels of this module or package. It is imported, which runs its code.",
)
@click.option(
    "-j", "--jobs", type=click.IntRange(min=1), help="Compiles at a time, or with --plan, cells [default: all cores]."
)
@click.option("--require-warm", is_flag=True, help="Exit with 1 if anything was left out.")
@click.option("--plan", type=FILE, help="Build each job of this TOML file for each of its targets.")
@click.option("--check", is_flag=True, help="Build nothing, and exit with 1 unless all of the plan would start warm.")
@click.option("--shard", metavar="I/N", help="Take only this part of the plan. I counts from 1.")
@click.option(
    "--ray", type=TEXT, metavar="ADDRESS", help="Run the plan on this Ray cluster, such as head:6379 or auto."
)
@click.option(
    "--ray-wait", type=DURATION, help="How long Ray gets to answer, or to add a node for a job [default: 1m]."
)
@click.option("--upload", is_flag=True, help="Send the plan's folder to Ray's workers, which otherwise must have it.")
@click.option("--json", "as_json", is_flag=True, help="Print a plan's results as JSON, for scripts.")
@click.argument("command", metavar="[-- COMMAND...]", shell_complete=click.Path().shell_complete, nargs=-1)
def prewarm(
    targets: tuple[str, ...],
    gpus: int,
    time_limit: float | None,
    path: str | None,
    from_bundles: tuple[str, ...],
    imports: tuple[str, ...],
    jobs: int | None,
    require_warm: bool,
    command: tuple[str, ...],
    plan: str | None,
    **of_a_plan: Any,
) -> None:
    """Build a job's kernels for GPUs that need not be there.

    It builds every kernel that a command uses, or that a recording holds, for each target. A CUDA build of torch
    runs on a stand-in for the target's card, where everything compiles and nothing is computed.

    With --plan it builds many jobs into the remote or a bundle, and skips what is there already.
    """
    if plan:
        _refuse(("targets", "gpus", "command"), "does not go with --plan, whose jobs say that")
        _refuse(("from_bundles", "imports"), "does not go with --plan, which runs each command for each target")
        return prewarm_plan(plan, PlanOptions(**of_a_plan), path, jobs, time_limit, require_warm)
    _refuse(PlanOptions._fields, "needs --plan")
    if not targets:
        raise click.UsageError("Missing option '--target', or '--plan'.")
    cache = cache_with(open_cache().settings)
    try:
        report = run_prewarm(
            targets,
            command_of(command, gpus, time_limit),
            from_bundles,
            imports,
            path,
            jobs,
            cache,
            lambda builds, total: output.progress(builds, "Building", total),
        )
    except PrewarmError as error:
        output.lines(str(error), err=True)
        sys.exit(1)
    output.lines(str(report))
    if require_warm and report.left_out:
        output.line(f"--require-warm fails: {len(report.left_out):,} left out.", err=True)
        sys.exit(1)


def _refuse(names: tuple[str, ...], why: str) -> None:
    """Raises UsageError if any of these options was given."""
    context = click.get_current_context()
    for each in context.command.params:
        if each.name in names and context.get_parameter_source(each.name) == ParameterSource.COMMANDLINE:
            if isinstance(each, click.Option):
                raise click.UsageError(f"{each.opts[-1]} {why}")
            if context.params[each.name]:
                raise click.UsageError(f"a command {why}")
