"""A real Ray cluster, in namespaces of its own: its network has only loopback, and nothing of it outlives a test."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from tests.processes import TIMEOUT, only_loopback, require

ADDRESS = "127.0.0.1:6379"
_RAY = [sys.executable, "-m", "ray.scripts.scripts"]


class RayCluster:
    """A head that takes no task. `add_worker` adds the nodes that do."""

    def __init__(self, root, environment=os.environ):
        require(find_spec("ray"), "it needs Ray")
        self.root, self._nodes = Path(root), 0
        (self.root / "home").mkdir(parents=True)
        # Sockets' paths must be short, so it has its own /dev/shm.
        self.environment = {**environment, "HOME": str(self.root / "home"), "RAY_TMPDIR": "/dev/shm"}
        self.environment |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "disabled"}
        # Otherwise it starts workers that may never be used.
        self.environment["RAY_enable_worker_prestart"] = "0"
        # Everything in the namespaces ends with their first process, which ends with its input.
        shell = "mount -t tmpfs none /dev/shm && echo && { cat <&3 >/dev/null & wait; } 3<&0"
        words = [*only_loopback(), "unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c", shell]
        self._holder = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __enter__(self):
        try:
            assert self._holder.stdout.readline()
            self._start("--head", "--num-cpus=0", "--include-dashboard=false", "--disable-usage-stats")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._holder.communicate(timeout=TIMEOUT)

    def add_worker(self, *options, **variables):
        self._start(f"--address={ADDRESS}", "--num-cpus=1", *options, **variables)

    def start(self, *words, **variables):
        """Starts a command inside the cluster's namespaces."""
        spaces = f"/proc/{self._holder.pid}/ns"
        enter = ["nsenter", "--preserve-credentials", f"--user={spaces}/user", f"--net={spaces}/net"]
        enter += [f"--mount={spaces}/mnt", f"--pid={spaces}/pid_for_children", "env", "-C", self.root]
        environment = self.environment | {name: str(value) for name, value in variables.items()}
        pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen([*map(str, (*enter, *words))], env=environment, text=True, **pipes)

    def run(self, *words, status=0, **variables):
        """Runs a command there, and returns its output and its errors."""
        return ended(self.start(*words, **variables), status)

    def start_plan(self, plan, *options, **variables):
        # A loaded machine must not pass for a cluster that does not answer.
        words = "prewarm", "--plan", plan, "--ray", ADDRESS, "--json", "--ray-wait", TIMEOUT, *options
        return self.start(sys.executable, "-m", "kernelcache", *words, **variables)

    def _start(self, *options, **variables):
        # Nodes on one machine must not share the ports of their workers.
        self._nodes += 1
        ports = f"--min-worker-port={20000 + 100 * self._nodes}", f"--max-worker-port={20099 + 100 * self._nodes}"
        common = "--node-ip-address=127.0.0.1", "--object-store-memory=80000000", "--dashboard-agent-listen-port=0"
        # Its daemons would keep a pipe open.
        log = self.root / f"node{self._nodes}.log"
        process = self.start("sh", "-c", '"$@" >"$0" 2>&1', log, *_RAY, "start", *common, *ports, *options, **variables)
        process.communicate(timeout=TIMEOUT)
        assert process.returncode == 0, log.read_text()


def ended(process, status=0, timeout=TIMEOUT):
    """Waits for a process, and returns its output and its errors."""
    out, err = process.communicate(timeout=timeout)
    assert process.returncode == status, out + err
    return out, err
