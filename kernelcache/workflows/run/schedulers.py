"""Tells from a scheduler's variables which launch of which job a process belongs to."""

from collections.abc import Mapping


def launch_of(environment: Mapping[str, str]) -> str:
    """Returns a name that all nodes of one launch share, such as "slurm 4711", or "" under no scheduler."""
    job_id = environment.get("SLURM_JOB_ID", "").strip()
    return f"slurm {job_id}" if job_id else ""
