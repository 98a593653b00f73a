"""Has a release, taken from git's history, write run reports and jobs' lists into tests/released/RELEASE/runs."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TOKEN = "only-for-this-tool"
JOB = """
import kernelcache as kc
key = kc.Key({"kernel": "gemm"}, "", "mycc 1")
kc.Cache().get_or_compile(key, lambda: kc.Entry(key, b"binary", name="gemm", origin="mylib"))
kc.Cache().bypass("it reads the clock", name="stamp", origin="mylib")
"""


def freeze(commit, scratch):
    """One node runs the job on a folder remote, and another on a service."""
    archive = subprocess.run(["git", "archive", commit, "kernelcache"], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    subprocess.run(["tar", "-x", "-C", scratch], input=archive.stdout, check=True)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("KERNELCACHE_")}
    environment |= {"KERNELCACHE_REMOTE_TOKEN": TOKEN, "KERNELCACHE_REMOTE_TIMEOUT": "30"}

    def start(*words, **variables):
        command = [sys.executable, "-m", "kernelcache", *words]
        return subprocess.Popen(command, cwd=scratch, env=environment | variables, stdout=subprocess.PIPE, text=True)

    with start("serve", "--dir", "made/service", "--port", "0", "--token", TOKEN) as service:
        try:
            for folder, remote in (("made/node", "made/remote"), ("other", service.stdout.readline().split()[-1])):
                words = ["run", "--dir", folder, "--job", "train", "--", sys.executable, "-c", JOB]
                assert start(*words, KERNELCACHE_REMOTE=remote).wait() == 0
        finally:
            service.terminate()
    # This also folds the database's log into it.
    assert start("verify", "--dir", "made/service").wait() == 0
    release = start("--version").communicate()[0].split()[-1]
    unwanted = shutil.ignore_patterns("toolchains", "owed", "locks")
    shutil.copytree(scratch / "made", ROOT / "tests/released" / release / "runs", ignore=unwanted)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    with tempfile.TemporaryDirectory() as scratch:
        freeze(parser.parse_args().commit, Path(scratch))


if __name__ == "__main__":
    main()
