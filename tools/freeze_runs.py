"""Has a release, taken from git's history, write run reports and jobs' lists into tests/released/RELEASE/runs."""

import shutil
import subprocess
import sys

from freeze_release import RELEASED, with_a_release

TOKEN = "only-for-this-tool"
JOB = """
import kernelcache as kc
key = kc.Key({"kernel": "gemm"}, "", "mycc 1")
kc.Cache().get_or_compile(key, lambda: kc.Entry(key, b"binary", name="gemm", origin="mylib"))
kc.Cache().bypass("it reads the clock", name="stamp", origin="mylib")
"""


def freeze(scratch, environment):
    """One node runs the job on a folder remote, and another on a service."""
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
    shutil.copytree(scratch / "made", RELEASED / release / "runs", ignore=unwanted)


if __name__ == "__main__":
    with_a_release(freeze, __doc__)
