"""Gets at what `tools/freeze_release.py` has frozen."""

import shutil
import zipfile
from pathlib import Path

import kernelcache as kc
from tests.released import job

HERE = Path(__file__).parent
# How many entries each has.
RELEASES = {"0.2.0": 6, "0.3.0": 11}


def copy_of(release, place, path):
    """Copies a release's store, remote or bundle. A folder may have another release's already."""
    source = HERE / release / place
    return shutil.copytree(source, path, dirs_exist_ok=True) if source.is_dir() else shutil.copy(source, path)


def records_in(path):
    """The bytes of each record in a store, a folder remote or a bundle."""
    if path.is_dir():
        return {each.read_bytes() for each in path.rglob("*.kce")}
    with zipfile.ZipFile(path) as bundle:
        return {bundle.read(name) for name in bundle.namelist() if name.endswith(".kce")}


def run_job(release, folder, monkeypatch):
    """Runs a release's job in strict mode, and returns how many compiles and faults that took."""
    monkeypatch.chdir(folder)
    monkeypatch.setenv("KERNELCACHE_STRICT", "1")
    # The tests may have a later NVRTC than the release had.
    monkeypatch.setenv("KERNELCACHE_TOOLCHAIN", "any")
    before = kc.stats()
    job.main(release)
    return kc.stats().compiles + kc.stats().errors - before.compiles - before.errors
