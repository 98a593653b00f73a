"""Rebuilds recorded Triton kernels for other GPUs, in processes that import only the modules that the user names."""

import importlib.util
import json
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from kernelcache.compilers.targets import PREWARM_VARIABLE, distinct_gpus, fits
from kernelcache.compilers.triton_recipe import NO_RECIPE, RECIPE_KIND, RECIPE_VERSION, why_not_imported
from kernelcache.entries.entry import Entry
from kernelcache.errors import ArgumentError
from kernelcache.integrations import registry
from kernelcache.support.threads import Pool
from kernelcache.workflows.prewarming.prewarm_command import bypasses_in
from kernelcache.workflows.prewarming.prewarm_report import Report
from kernelcache.workflows.run.command import Finished, run_command
from kernelcache.workflows.run.scratch import scratch_folder

_ORIGIN = "triton"
# Under our command's name, Ctrl-C ends it with no traceback.
_PROGRAM = (
    "import sys; sys.argv[0] = 'kernelcache'; sys.path[:] = sys.argv[3:]; "
    "from kernelcache.integrations.triton.rebuilding import main; main(*sys.argv[1:3])"
)
# Starting a process, which may import torch, costs as much as several compiles.
_KERNELS_WORTH_A_PROCESS = 8


class _Batch(NamedTuple):
    """The kernels that one process builds."""

    target: str
    kernels: list[Entry]


def checked_modules(given: object) -> list[str]:
    """Reads a list of modules' names, or a string of them with commas. Raises ArgumentError for anything else."""
    texts = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    names = [name.strip() for text in texts for name in str(text).split(",")]
    for name in names:
        if name.endswith(".py") or not all(part.isidentifier() for part in name.split(".")):
            raise ArgumentError(f"{name!r} is not the name of a module; write it as after `import`, such as mylib.ops")
    return names


def is_triton_kernel(entry: Entry) -> bool:
    """Whether an entry is a Triton kernel that has a recipe, or says why it has none."""
    return entry.recipe.kind == RECIPE_KIND if entry.recipe else NO_RECIPE in entry.labels


def rebuild(
    recorded: list[Entry], targets: list[str], modules: Sequence[str], directory: str | None, jobs: int, report: Report
) -> list[Entry]:
    """Builds each kernel for each GPU target, and returns the builds. The report lists those that it cannot."""
    gpus, variants = distinct_gpus(targets), _by_variant(recorded)
    if not gpus:
        report.left_out += [
            (each.name, each.target, "it is a GPU's kernel, and no target is a GPU") for each in recorded
        ]
    batches = []
    for gpu in gpus:
        kernels = []
        for builds in variants:
            if reason := _obstacle(builds[0], modules):
                _leave_out(builds, gpu, reason, report)
            else:
                kernels.append(builds[0])
        count = min(max(jobs // len(gpus), 1), -(-len(kernels) // _KERNELS_WORTH_A_PROCESS))
        batches += [_Batch(gpu, kernels[start::count]) for start in range(count)]
    with Pool(jobs, "prewarm") as pool:
        outcomes = list(pool.map(lambda batch: _run(batch, modules, directory), batches))
    builds_of = {builds[0].id: builds for builds in variants}
    changed = set()
    for (gpu, kernels), (finished, results) in zip(batches, outcomes):
        report.left_out += bypasses_in(finished, gpu)
        cut_short = {"failed": f"the process that was to build it ended with status {finished.status}"}
        for at, kernel in enumerate(kernels):
            result = results[at] if at < len(results) else cut_short
            if cause := finished.recording_fault or result.get("failed"):
                report.failed.append((kernel.name, gpu, cause))
            elif "left_out" in result:
                _leave_out(builds_of[kernel.id], gpu, result["left_out"], report)
            elif result["has_changed"]:
                changed.add(kernel.name)
    if changed:
        report.warnings.append(
            f"These were built from the code here, which is not as recorded: {', '.join(sorted(changed))}."
        )
    report.warnings += [
        f"No recorded Triton kernel is in the module {name}."
        for name in modules
        if all(why_not_imported(_module_of(each), [name]) for each in recorded)
    ]
    return [record.entry for finished, _ in outcomes for record in finished.records]


def _by_variant(recorded: list[Entry]) -> list[list[Entry]]:
    """Groups the entries that are builds of one recipe, the slowest to compile first."""
    groups: dict[str, list[Entry]] = {}
    for entry in sorted(recorded, key=lambda entry: -entry.compile_seconds):
        groups.setdefault(repr(entry.recipe) if entry.recipe else entry.id, []).append(entry)
    return list(groups.values())


def _module_of(entry: Entry) -> str:
    return str(entry.recipe.data.get("module", "")) if entry.recipe else ""


def _obstacle(entry: Entry, modules: Sequence[str]) -> str:
    """Says why no process need be started for a kernel, or returns ""."""
    if entry.recipe is None:
        return entry.labels[NO_RECIPE]
    if entry.recipe.version != RECIPE_VERSION:
        return "its kind of recipe is not known to this version of kernelcache"
    if reason := why_not_imported(_module_of(entry), modules):
        return reason
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed here"
    return "" if registry.is_on(_ORIGIN) else "KERNELCACHE_ADAPTERS turns Triton's adapter off"


def _leave_out(builds: list[Entry], gpu: str, reason: str, report: Report) -> None:
    """Lists a kernel that is not rebuilt, unless one of its recorded builds serves."""
    if not any(fits(each.target, gpu) for each in builds):
        report.left_out.append((builds[0].name, gpu, reason))


def _run(batch: _Batch, modules: Sequence[str], directory: str | None) -> tuple[Finished, list[dict[str, Any]]]:
    """Runs one process, and returns what it said of each kernel that it got to."""
    recipes = [dict(each.recipe.data) for each in batch.kernels if each.recipe]
    with scratch_folder() as folder:
        tasks, results = os.path.join(folder, "tasks"), os.path.join(folder, "results")
        with open(tasks, "w", encoding="utf-8") as file:
            json.dump({"target": batch.target, "modules": list(modules), "recipes": recipes}, file, default=repr)
        variables = {"KERNELCACHE_STRICT": "0", "KERNELCACHE_TOOLCHAIN": "exact", PREWARM_VARIABLE: batch.target}
        command = [sys.executable, "-c", _PROGRAM, tasks, results, *sys.path]
        with open(results, "w+", encoding="utf-8") as file:
            finished = run_command(command, directory, record=True, variables=variables)
            return finished, [json.loads(line) for line in file if line.endswith("\n")]
