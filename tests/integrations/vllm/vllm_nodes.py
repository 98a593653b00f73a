"""Fresh nodes that start vLLM's engine. It asks outside addresses by default, so its network has only loopback."""

import json
import tempfile
from importlib.util import find_spec
from pathlib import Path

from tests.integrations.stand_in import cuda_nodes
from tests.nodes import FreshNode
from tests.processes import TIMEOUT, only_loopback, require

JOB = Path(__file__).with_name("engine_job.py")
OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1"}
OFFLINE |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


class EngineNode(FreshNode):
    """`card` is a target to simulate. With None, the node has the machine's GPU, or prewarms."""

    # One command may start several engines.
    timeout = 3 * TIMEOUT

    def __init__(self, root, *, card=None, bundle=None, **options):
        cuda_nodes.require_cuda_torch()
        require(find_spec("vllm"), "it needs vLLM")
        beside = JOB.with_name("in_the_worker.py"), Path(cuda_nodes.__file__).with_name("simulated_card.py")
        super().__init__(root, JOB, *beside, **options)
        # FlashInfer takes minutes to build its sampler.
        self.environment |= OFFLINE | {"VLLM_USE_FLASHINFER_SAMPLER": "0"}
        # A socket's path must be short.
        self._sockets = tempfile.TemporaryDirectory()
        self.environment["VLLM_RPC_BASE_PATH"] = self._sockets.name
        # FlashInfer would name the ptxas on PATH, which may be a script.
        own = Path(find_spec("triton").origin).with_name("backends") / "nvidia/bin/ptxas-blackwell"
        self.environment["TRITON_PTXAS_BLACKWELL_PATH"] = str(own)
        if card:
            self.environment |= cuda_nodes.simulated(cuda_nodes.profile_of(card), 1, self.root)
        if bundle:
            self.environment["KERNELCACHE_BUNDLES"] = str(bundle)

    def command(self, *engines):
        return [*only_loopback(), self.python, self.script, *map(json.dumps, engines or [{}])]

    def start(self, *engines, options=()):
        """Starts each engine under `kernelcache run`. Returns what `starts_in` does, and the run's report."""
        report = self.root / "report.json"
        output = self.kernelcache("run", "--report", report, *options, "--", *self.command(*engines))
        return starts_in(output), json.loads(report.read_text())

    def prewarm(self, target, *engines):
        """Rehearses the start of each engine, and returns the bundle."""
        bundle = self.root / "kernels.kcb"
        self.kernelcache("prewarm", "--target", target, "--require-warm", "-o", bundle, "--", *self.command(*engines))
        return bundle


def starts_in(output):
    """Returns for each engine its answer, the pieces that it compiled, their hits, and their CPU seconds."""
    starts, pieces = [], []
    for result in cuda_nodes.results_in(output):
        if "answer" in result:
            sums = {name: sum(piece[name] for piece in pieces) for name in ("hits", "seconds")}
            starts.append(result | sums | {"pieces": len(pieces)})
            pieces = []
        else:
            pieces.append(result)
    return starts
