"""A fresh node gets its own program's result, whatever a slightly different program has left in the remote."""

import json
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.integrations.inductor.torch_nodes import ForkedNode

pytestmark = pytest.mark.slow

PAIRS = Path(__file__).with_name("inductor_pairs.py")
JOB = "import runpy; runpy.run_path(os.path.join(sys.path[0], 'inductor_pairs.py'), run_name='__main__')"
# What torch gives with no cache: for the first program, and for the second.
RIGHT = {
    "inputs": {
        "rank_of_a_dtensor": ([5, 6], [7, 8]),
        # These two give the number of graphs that hit.
        "rank_that_a_pass_bakes_in": (0, 0),
        "unchanged_tensor_parallel_model": (0, 1),
        "float_that_is_baked_in": ([[1, 2]], [[1.5, 3], [3, 6]]),
        "overlap_of_arguments": ([2.5, 3.5], [101.5, 2.5]),
        "offset_of_an_argument": ([-3, -4], [-3, -4]),
        "guard_from_before_the_compile": (18, 18),
        "back_end_of_attention": ("flash", "math"),
        "dtype_that_autocast_defaults_to": ("torch.bfloat16", "torch.float16"),
        "default_of_a_custom_op": (1, 8),
        "shape_of_a_custom_ops_result": (8, 12),
        "python_that_tracing_runs": ([2, 2, 2], [4, 4, 4]),
        "graph_that_is_retained": ([160, 160], [320, 320]),
        "handlers_that_loss_parallel_installs": (6, 3),
        "layout_that_a_custom_op_is_given": (1, 2),
    },
    "compiler": {
        "lowering_on_the_first_node": (7, 0),
        "value_that_a_lowering_captures": (2, 3),
        "variable_that_a_lowering_reads": (2, 3),
        "torchs_lowering_of_another_op": (0, 1),
        "decomposition_on_the_second_node": (0, 3),
        "patch_that_takes_torchs_name": (4, 5),
        "torchs_function_under_another_name": (0, 1),
        "pattern": (0, 1),
        "pass_whose_uuid_is_stale": (0, 1),
        "stage_that_a_back_end_passes": (0, 1),
        "table_that_a_back_end_passes": (0, 1),
        "kernel_in_the_dispatcher": (0, 3),
        "kernel_in_python": (0, 3),
        "values_behind_a_module_an_enum_and_a_class_of_torchs": ([4, 4, 4], [6, 6, 6]),
        "copy_of_the_decompositions_that_is_in_use": (3, 2),
        "custom_op_that_a_decomposition_calls": (3, 4),
        "pass_that_asks_where_a_node_came_from": (2, 3),
        "default_of_torchs_function": (-0.5, -0.25),
    },
}
# A word of each reason for which the second program is retraced.
RETRACED = {
    "inputs": [
        "a float argument",
        "custom op pairs.shift",
        "custom op pairs.ones",
        "Python of power",
        "_in_memory",
    ],
    "compiler": [
        "uses os",
        "aten::sin has a kernel that is not torch's",
        "torch does not cache it",
        "pairs.product",
        "nn_module_stack",
    ],
}


@pytest.mark.parametrize("group", RIGHT)
def test_each_of_two_programs_with_one_key_gets_its_own_result_and_is_then_warm(tmp_path, group):
    def node(name, **options):
        return ForkedNode(tmp_path / name, JOB, PAIRS, remote=tmp_path / "remote", **options)

    first, second = ({name: both[side] for name, both in RIGHT[group].items()} for side in (0, 1))
    assert json.loads(node("first").run(group, "first")) == first
    assert json.loads(node("second").run(group, "second")) == second

    third = node("third", strict=True)
    # That also makes it a process of its own, which imports torch under the adapter.
    third.environment["PYTHONHASHSEED"] = "7"
    command = ("--require-warm", "--report", tmp_path / "report", "--", third.python, third.script)
    assert json.loads(third.kernelcache("run", *command, group, "second", "again")) == second
    events = json.loads((tmp_path / "report").read_text())["events"]
    reasons = [each["reason"] for each in events if each["outcome"] == "retraced"]
    # Torch 2.16 no longer bakes that program's float in under one key.
    needed = set(RETRACED[group]) - ({"a float argument"} if version("torch").startswith("2.16.") else set())
    assert all(any(word in reason for reason in reasons) for word in needed), reasons
    allowed = (*RETRACED[group], "is not shared", "autograd_function_apply", "function power", "_enter_autocast")
    assert all(any(word in reason for word in allowed) for reason in reasons), reasons
