"""What counts as a change during a compile, for every compiler."""

import os
from pathlib import Path

import pytest

from kernelcache.headers.disk import status_of
from kernelcache.headers.watch import Watch, wait_a_tick


def relink():
    os.remove("link")
    os.symlink("inc", "link")


def replace_the_folder():
    os.rename("inc", "old")
    os.rename("other", "inc")


def come_and_go():
    Path("inc/asked.h").touch()
    os.remove("inc/asked.h")


def edit_keeping_size_and_time():
    status = os.stat("inc/v.h")
    Path("inc/v.h").write_text("2")
    os.utime("inc/v.h", ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("is_seen_before", [True, False])
@pytest.mark.parametrize(
    ("change", "changed"),
    [
        (Path("inc/output.o").touch, None),
        (edit_keeping_size_and_time, "link/v.h"),
        (Path("inc/v.h").unlink, "link/v.h"),
        (relink, "link"),
        (replace_the_folder, "inc"),
        (come_and_go, "inc/asked.h"),
    ],
)
def test_only_a_change_to_an_input_counts(tmp_path, monkeypatch, is_seen_before, change, changed):
    monkeypatch.chdir(tmp_path)
    for folder in ("inc", "other"):
        os.mkdir(folder), Path(folder, "v.h").write_text("1")
    os.symlink("inc", "link")
    wait_a_tick()
    with Watch({"link/v.h": status_of("link/v.h")} if is_seen_before else {}, ["inc"]) as watch:
        change()
        found = watch.changed({"link/v.h": status_of("link/v.h")}, ["inc/asked.h"])
    assert found in ({"inc", "link"} if change is replace_the_folder else {changed})
