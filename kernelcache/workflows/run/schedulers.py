"""Tells from a scheduler's variables which launch of which job a process belongs to."""

import re
from collections.abc import Mapping

from kernelcache.integrations.startup.sitecustomize import RAY_VARIABLE

_MAX_LENGTH = 200
# What Slurm calls a job that was given no name: its program, or the way in which it was submitted.
_NOT_A_NAME = r"(?:ba|z|da)?sh|python[\d.]*t?|torchrun|accelerate|deepspeed|env|uv|wrap|sbatch|interactive|submitit"
# Kubernetes makes up the ends of names from these. A number alone is more likely a model's size.
_RANDOM = "[bcdfghjklmnpqrstvwxz2456789]"
_RANDOM_ENDING = rf"(?:-(?!\d+-){_RANDOM}{{6,10}})?-(?!\d+$){_RANDOM}{{5}}$"
# Kubeflow's role and index, or a CronJob's time.
_OWNERS_ENDING = r"-(?:(?:master|worker|launcher|node)-\d+|launcher|\d{8,})$"
# A worker that Ray starts ahead of any job.
_NO_RAY_JOB = "ffffffff"


def launch_of(environment: Mapping[str, str]) -> str:
    """Returns a name that all nodes of one launch share, such as "slurm 4711", or "" under no scheduler."""
    values = _Values(environment)
    return (_ray(values) or _slurm(values) or _torchrun(values) or _kubernetes(values))[:_MAX_LENGTH]


def job_of(environment: Mapping[str, str]) -> str:
    """Returns the scheduler's name for a job, which its next launch will have too, or "" if there is none."""
    values = _Values(environment)
    if values["SLURM_JOB_ID"]:
        return "" if re.fullmatch(_NOT_A_NAME, values["SLURM_JOB_NAME"]) else values["SLURM_JOB_NAME"]
    # The pods of a Ray cluster run many jobs.
    if values["KUBERNETES_SERVICE_HOST"] and not values["RAY_JOB_CONFIG_JSON_ENV_VAR"]:
        pod, index = values["HOSTNAME"], f"-{values['JOB_COMPLETION_INDEX']}"
        owner = pod.removesuffix(index) if pod.endswith(index) else re.sub(_RANDOM_ENDING, "", pod, count=1)
        return re.sub(_OWNERS_ENDING, "", owner, count=1)
    return ""


def ray_function(environment: Mapping[str, str]) -> str:
    """Returns the name of the Ray task that started a watcher, or ""."""
    return "".join(environment.get(RAY_VARIABLE, "").split()[2:]).removeprefix("__main__.")


class _Values:
    """Variables without spaces around them. One that is not set is ""."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment

    def __getitem__(self, name: str) -> str:
        return self._environment.get(name, "").strip()


def _ray(values: _Values) -> str:
    # Each cluster numbers its jobs from 1.
    if told := values[RAY_VARIABLE].split()[:2]:
        return f"ray {' in '.join(told)}"
    return "" if values["RAY_JOB_ID"] in ("", _NO_RAY_JOB) else f"ray {values['RAY_JOB_ID']}"


def _slurm(values: _Values) -> str:
    """Names a task of an array as squeue does. A job that is requeued keeps its id."""
    if not (job := values["SLURM_JOB_ID"]):
        return ""
    if values["SLURM_ARRAY_JOB_ID"] and values["SLURM_ARRAY_TASK_ID"]:
        job = f"{values['SLURM_ARRAY_JOB_ID']}_{values['SLURM_ARRAY_TASK_ID']}"
    restarts = values["SLURM_RESTART_COUNT"]
    return f"slurm {job}" if restarts in ("", "0") else f"slurm {job}, restart {restarts}"


def _torchrun(values: _Values) -> str:
    if (run_id := values["TORCHELASTIC_RUN_ID"]) == "none":
        return f"torchrun {values['MASTER_ADDR']}:{values['MASTER_PORT']}" if values["MASTER_ADDR"] else ""
    return run_id and f"torchrun {run_id}"


def _kubernetes(values: _Values) -> str:
    """The pods of an Indexed Job, or of Kubeflow's, are one launch. Any other pod is one of its own."""
    if not (values["KUBERNETES_SERVICE_HOST"] and (pod := values["HOSTNAME"])):
        return ""
    if index := values["JOB_COMPLETION_INDEX"]:
        return f"kubernetes {pod.removesuffix(f'-{index}')}"
    return "kubernetes " + re.sub(r"-(?:master|worker)-\d+$", "", pod)
