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


def freeze(commit, scratch):
    archive = subprocess.run(["git", "archive", commit, "kernelcache"], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    subprocess.run(["tar", "-x", "-C", scratch], input=archive.stdout, check=True)
    job = runpy.run_path(shutil.copy(RELEASED / "job.py", scratch))
    environment = {name: value for name, value in os.environ.items() if not name.startswith("KERNELCACHE_")}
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    with tempfile.TemporaryDirectory() as scratch:
        freeze(parser.parse_args().commit, Path(scratch))


if __name__ == "__main__":
    main()
