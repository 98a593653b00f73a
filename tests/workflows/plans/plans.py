"""Plans for tests, and small jobs for them."""

import json
import sys
from pathlib import Path

# It compiles one kernel for the cell's target with a library of its own. Its arguments are statements to run after.
JOB = """
import os, subprocess, sys, time
import kernelcache as kc

target, name = os.environ.get("KERNELCACHE_TARGET", "sm_90"), os.environ.get("KERNEL", "gemm")

def build():
    with open(os.environ["BUILDS"], "a") as file:
        file.write(f"{name} {target}\\n")
    return b"binary"

def note_pids(*pids):
    with open(f"{os.environ['BUILDS']}.draft{os.getpid()}", "w") as file:
        file.write(" ".join(map(str, pids)))
    os.rename(file.name, f"{os.environ['BUILDS']}.{target}")

def hang():
    children = [subprocess.Popen(["sleep", "600"], start_new_session=alone) for alone in (False, True)]
    orphan = subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True, text=True)
    note_pids(os.getppid(), os.getpid(), orphan, *(each.pid for each in children))
    time.sleep(600)

key = kc.Key({"source": name}, target=target, toolchain=os.environ.get("LIBRARY", "mylib 1.0"))
kc.Cache(os.environ.get("STORE")).find(kc.Query(key, name, "mylib")).obtain(build)
for statement in sys.argv[1:]:
    exec(statement)
"""


def job(name, *statements, **keys):
    """Describes a job that runs JOB, with a kernel of its own name."""
    env = {"KERNEL": name} | keys.pop("env", {})
    return {"name": name, "command": [sys.executable, "job.py", *statements], "env": env, **keys}


def write_plan(folder, *jobs, targets=("H100",)):
    """Writes a plan, with JOB beside it, and returns its path."""
    (folder := Path(folder)).mkdir(exist_ok=True)
    (folder / "job.py").write_text(JOB)
    lines = [f"targets = {_toml(targets)}"]
    for each in jobs:
        lines += ["[[job]]", *(f"{key} = {_toml(value)}" for key, value in each.items())]
    (path := folder / "plan.toml").write_text("\n".join(lines) + "\n")
    return path


def states(results):
    """Returns the state of each cell in the results of `--json`."""
    return {(each["job"], each["target"]): each["state"] for each in results["cells"]}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(each)}" for key, each in value.items()) + "}"
    return json.dumps(value, default=str)
