"""The names of a job and of its launch."""

import sys

import pytest

from kernelcache.integrations.early import roots
from kernelcache.workflows.run.auto.naming import default_name
from kernelcache.workflows.run.schedulers import job_of, launch_of

POD = "KUBERNETES_SERVICE_HOST=127.0.0.1 HOSTNAME="


@pytest.mark.parametrize(
    ("variables", "launch", "job"),
    [
        ("HOSTNAME=laptop SLURM_JOB_NAME=stale RAY_JOB_ID=ffffffff", "", ""),
        ("SLURM_JOB_ID=7 SLURM_STEP_ID=2 SLURM_JOB_NAME=llama TORCHELASTIC_RUN_ID=a", "slurm 7", "llama"),
        ("SLURM_JOB_ID=9 SLURM_ARRAY_JOB_ID=7 SLURM_ARRAY_TASK_ID=0 SLURM_JOB_NAME=wrap", "slurm 7_0", ""),
        ("SLURM_JOB_ID=7 SLURM_RESTART_COUNT=2 SLURM_JOB_NAME=python3.12", "slurm 7, restart 2", ""),
        ("TORCHELASTIC_RUN_ID=none MASTER_ADDR=gpu1 MASTER_PORT=29500", "torchrun gpu1:29500", ""),
        ("TORCHELASTIC_RUN_ID=none", "", ""),
        ("RAY_JOB_ID=02000000 SLURM_JOB_ID=7", "ray 02000000", ""),
        (POD + "train-x7k2p", "kubernetes train-x7k2p", "train"),
        (POD + "nightly-28930140-x7k2p", "kubernetes nightly-28930140-x7k2p", "nightly"),
        (POD + "llama-70b-7d9f8b6c54-x7k2p", "kubernetes llama-70b-7d9f8b6c54-x7k2p", "llama-70b"),
        (POD + "big-model-3 JOB_COMPLETION_INDEX=3", "kubernetes big-model", "big-model"),
        (POD + "resnet-50-x7k2p", "kubernetes resnet-50-x7k2p", "resnet-50"),
        (POD + "llama-3-7d9f8b6c54-x7k2p", "kubernetes llama-3-7d9f8b6c54-x7k2p", "llama-3"),
        (POD + "llama-4-0 JOB_COMPLETION_INDEX=0", "kubernetes llama-4", "llama-4"),
        (POD + "seq-24576", "kubernetes seq-24576", "seq-24576"),
        (POD + "data-worker-x7k2p", "kubernetes data-worker-x7k2p", "data-worker"),
        (POD + "gpt-2-node-0-3 JOB_COMPLETION_INDEX=3", "kubernetes gpt-2-node-0", "gpt-2"),
        (POD + "gpt-2-launcher-x7k2p", "kubernetes gpt-2-launcher-x7k2p", "gpt-2"),
        (POD + "bert-worker-12", "kubernetes bert", "bert"),
        (POD + "bert-master-0 TORCHELASTIC_RUN_ID=b1", "torchrun b1", "bert"),
    ],
)
def test_a_scheduler_names_the_launch_and_the_job(variables, launch, job):
    environment = dict(each.split("=") for each in variables.split())
    assert (launch_of(environment), job_of(environment)) == (launch, job)
    assert launch_of({name: f" {value}\r\n" for name, value in environment.items()}) == launch


@pytest.mark.parametrize(
    ("program", "words", "name"),
    [
        ("-c", "-c SECRET", "python"),
        ("vllm", "/bin/vllm serve --api-key SECRET.py", "vllm"),
        ("torchrun", "/bin/torchrun --rdzv-id SECRET train.py", "train.py"),
        ("torch.distributed.run", "-m torch.distributed.run -m lab.train SECRET", "lab.train"),
        ("gone.py", "gone.py train.py", "gone.py"),
    ],
)
def test_no_argument_but_a_script_or_a_module_names_a_job(program, words, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("SLURM_JOB_ID", "KUBERNETES_SERVICE_HOST"):
        monkeypatch.delenv(variable, raising=False)
    (tmp_path / "train.py").touch()
    assert default_name(roots.PLAIN, program, [sys.executable, *words.split()]) == name
