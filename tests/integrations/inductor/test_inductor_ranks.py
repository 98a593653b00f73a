"""torch.compile in real gloo ranks, which must never wait for each other because of the cache."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.integrations.inductor.torch_nodes import ForkedNode
from tests.processes import require

pytestmark = pytest.mark.slow

JOIN = """
import datetime
import torch.distributed as dist
from torch.distributed._functional_collectives import all_reduce

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
store, rank, ranks = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
wait = datetime.timedelta(seconds=90)
dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks, timeout=wait)
"""


def together(tmp_path, *nodes):
    """Runs each node as one rank of a job, and returns their reports."""
    store = tmp_path / f"store of {nodes[0].root.name}"
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda rank: nodes[rank].report(store, rank, len(nodes)), range(len(nodes))))


def test_ranks_that_meet_while_they_compile_take_no_lock_and_build_each_kernel_once(tmp_path):
    code = (
        JOIN
        + """
from torch._inductor.custom_graph_pass import CustomGraphPass

class Meet(CustomGraphPass):
    def __call__(self, graph):
        dist.barrier()

    def uuid(self):
        return "meet"

config.post_grad_custom_post_pass = Meet()
report(result=torch.compile(lambda x: x.sin().sum())(torch.zeros(8)).item())
"""
    )
    nodes = [ForkedNode(tmp_path / name, code) for name in ("zero", "one")]
    builds = [node.log_builds() for node in nodes]
    for node in nodes:
        node.environment["KERNELCACHE_DIR"] = str(tmp_path / "cache")
    assert [report["result"] for report in together(tmp_path, *nodes)] == [0, 0]
    assert sum(log.read_text().count(".main.so") for log in builds) == 1
    # The graph is looked up only after its passes, so a warm rank still meets a cold one.
    assert [report["result"] for report in together(tmp_path, nodes[1], ForkedNode(tmp_path / "cold", code))] == [0, 0]


def test_a_graph_whose_compile_was_a_collective_is_compiled_by_every_rank_every_time(tmp_path):
    code = (
        JOIN
        + """
from torch._inductor.custom_graph_pass import CustomGraphPass

class Agree(CustomGraphPass):
    def __call__(self, graph):
        # No call here shows that it is a collective.
        with torch.utils._python_dispatch._disable_current_modes():
            ops = torch.ops._c10d_functional
            ops.wait_tensor(ops.all_reduce(torch.full([1], 50.0), "sum", "0"))

    def uuid(self):
        return "agree"

config.post_grad_custom_post_pass = Agree()
torch.compile(lambda x: x @ x)(torch.eye(2))
dist.all_reduce(count := torch.ones(1))
report(ranks=count.item())
"""
    )
    nodes = [ForkedNode(tmp_path / name, code, remote=tmp_path / "remote") for name in ("zero", "one")]
    together(tmp_path, *nodes)
    assert "a collective ran while it compiled" in nodes[0].stderr
    warm = ForkedNode(tmp_path / "warm", code, remote=tmp_path / "remote", strict=True)
    assert [report["ranks"] for report in together(tmp_path, warm, ForkedNode(tmp_path / "cold", code))] == [2, 2]


def test_a_warm_rank_beside_a_cold_one_hits_unless_compiling_is_a_collective(tmp_path):
    code = (
        JOIN
        + """
def step(x):
    return x @ x

def hits_of(**options):
    torch._dynamo.reset()
    counters.clear()
    assert torch.compile(step, options=options)(torch.eye(4)).sum() == 4
    return counters["inductor"]["fxgraph_cache_hit"]

alone = hits_of()
# Where torch has this switch, the ranks then gather each other's estimates in the middle of the compile.
if hasattr(torch._inductor, "config_comms"):
    torch._inductor.config_comms.runtime_estimations_align_across_all_distributed_ranks = True
report(alone=alone, together=hits_of(reorder_for_compute_comm_overlap=True))
"""
    )
    together(tmp_path, ForkedNode(tmp_path / "earlier", code, remote=tmp_path / "remote"))
    warm, cold = ForkedNode(tmp_path / "warm", code, remote=tmp_path / "remote"), ForkedNode(tmp_path / "cold", code)
    reports = together(tmp_path, warm, cold)
    assert [(report["alone"], report["together"]) for report in reports] == [(1, 0), (0, 0)]
    assert "the ranks compile together" in warm.stderr


def test_a_custom_op_that_the_ranks_may_autotune_together_makes_the_cache_step_aside(tmp_path):
    code = (
        JOIN
        + """
from kernelcache.integrations.inductor.proof.ranks import reason_to_compile_together
try:
    from torch._inductor.kernel.custom_op import CustomOpConfig, register_custom_op_autotuning
except ImportError:
    sys.exit(report(reasons=None))

@torch.library.custom_op("example::total", mutates_args=())
def total(x: torch.Tensor) -> torch.Tensor:
    return all_reduce(x, "sum", dist.group.WORLD)

before = reason_to_compile_together()
register_custom_op_autotuning(total, [CustomOpConfig()])
report(reasons=[before, reason_to_compile_together()])
"""
    )
    reasons = together(tmp_path, *(ForkedNode(tmp_path / name, code) for name in ("zero", "one")))[0]["reasons"]
    require(reasons, "this torch cannot autotune custom ops")
    assert reasons == ["", "the ranks may autotune a custom op together"]
