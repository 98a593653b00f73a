"""What kernelcache.pth adds to the start of a Python, and what KERNELCACHE_AUTO adds to a job.

The file's own cost is timed inside one process, as it is far below the noise of a start. Python 3.11 reads it twice
in a virtual environment. The rest are medians of whole commands, which take turns.
"""

import argparse
import os
import site
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time

LOOKUP = """
import time, kernelcache as kc
started = time.perf_counter()
kc.Cache().get_or_compile(kc.Key({"source": "a"}, "sm_90", "nvrtc 13.0"), lambda: b"a")
print(time.perf_counter() - started)
"""


def seconds_of_the_file():
    started = time.perf_counter()
    site.addpackage(sysconfig.get_path("purelib"), "kernelcache.pth", set())
    return time.perf_counter() - started


def seconds_of(code, environment):
    """Returns the time of the whole command, and what it has printed."""
    started = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, check=True)
    return time.perf_counter() - started, float(done.stdout or 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    rounds = range(parser.parse_args().rounds)
    if not os.path.exists(os.path.join(sysconfig.get_path("purelib"), "kernelcache.pth")):
        sys.exit("kernelcache.pth is not installed; install kernelcache again")
    for name in [name for name in os.environ if "KERNELCACHE_" in name]:
        del os.environ[name]
    print(f"kernelcache.pth, unset: {statistics.median(seconds_of_the_file() for _ in rounds) * 1000:.3f} ms a read")
    with tempfile.TemporaryDirectory() as folder:
        ways = [os.environ | {"KERNELCACHE_DIR": folder, "KERNELCACHE_AUTO": value} for value in "01"]
        for title, code, which in (("python -c pass", "pass", 0), ("one hit", LOOKUP, 0), ("its lookup", LOOKUP, 1)):
            times = [[seconds_of(code, way)[which] for way in ways] for _ in rounds]
            off, on = (statistics.median(each) * 1000 for each in zip(*times))
            print(f"{title}: {off:.1f} ms, and {on:.1f} ms with KERNELCACHE_AUTO=1")


if __name__ == "__main__":
    main()
