"""Has a release, taken from git's history, write a store, a signed remote and a signed bundle into tests/released."""

import argparse
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RELEASED = ROOT / "tests/released"


def freeze(scratch, environment):
    job = runpy.run_path(shutil.copy(RELEASED / "job.py", scratch))
    environment |= {"KERNELCACHE_DIR": "made/store", "KERNELCACHE_REMOTE": "made/remote"}
    environment |= {"KERNELCACHE_SIGNING_KEY": job["SHARED_KEY"], "KERNELCACHE_PRIVATE_KEY": job["PRIVATE_KEY"]}

    def python(*words):
        return subprocess.check_output([sys.executable, *words], cwd=scratch, env=environment, text=True).strip()

    release = python("-c", "import kernelcache; print(kernelcache.__version__)")
    python("job.py", release, "--trace")
    python("-m", "kernelcache", "export", "made/bundle.kcb")
    if release != "0.2.0":
        python("-m", "kernelcache", "push", "--job", "released")
    # These memos are about this machine's files.
    shutil.copytree(scratch / "made", RELEASED / release, ignore=shutil.ignore_patterns("toolchains", "plans"))


def with_a_release(freeze, description):
    """Unpacks the commit that the command line names, and calls `freeze` with its folder and a clean environment."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("commit")
    commit = parser.parse_args().commit
    archive = subprocess.run(["git", "archive", commit, "kernelcache"], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("KERNELCACHE_")}
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["tar", "-x", "-C", scratch], input=archive.stdout, check=True)
        freeze(Path(scratch), environment)


if __name__ == "__main__":
    with_a_release(freeze, __doc__)
