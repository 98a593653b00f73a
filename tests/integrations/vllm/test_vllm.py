"""vLLM's own engine: rehearsed with no GPU, and then started on a node that has the card."""

import json

import pytest

from kernelcache.support.gpu_profile import read_profile
from tests.integrations.vllm.vllm_nodes import EngineNode

pytestmark = [pytest.mark.slow, pytest.mark.cuda_torch]

# vLLM cuts the model at each of its two layers' attention. The pass edits the second piece, and the op the third.
PIECES = 3


def edited(op, default):
    return {"op_of_a_pass": op, "default_of_an_op": default}


def reasons(report, outcome):
    return [each["reason"] for each in report["events"] if (each["origin"], each["outcome"]) == ("inductor", outcome)]


def test_a_rehearsed_engine_is_warm_and_an_edited_one_misses(tmp_path):
    ci = EngineNode(tmp_path / "ci")
    node = EngineNode(tmp_path / "node", card="H100", bundle=ci.prewarm("H100"))
    assert not (ci.root / "home/.cache/vllm").exists()

    (first, again), report = node.start({}, {}, options=["--require-warm"])
    assert (first["pieces"], first["hits"]) == (PIECES, PIECES)
    assert {each["outcome"] for each in report["events"] if each["origin"] == "triton"} == {"hit"}
    assert all("bundled_autograd_cache" in each for each in reasons(report, "retraced"))
    # vLLM has saved the hits in its own file, and loads that as it would alone.
    assert again["pieces"] == 0

    # That file has a kernel, and so has the graph of one piece.
    node.kernelcache("revoke", "--name", "*silu*")
    (rebuilt, again), report = node.start({}, {})
    assert (rebuilt["pieces"], again["pieces"]) == (PIECES, 0)
    assert 0 < rebuilt["hits"] < PIECES
    assert any("silu" in each["name"] for each in report["events"] if each["outcome"] == "miss")

    option = {"compilation_config": {"inductor_compile_config": {"emulate_precision_casts": True}}}
    expected = [
        (edited("sin", 1.0), 1),
        # A recording sees past vLLM's file.
        (edited("sin", 1.0), PIECES),
        (edited("cos", 2.0), 1),
        ({"model": {"rms_norm_eps": 0.25}}, 0),
        (option, 0),
    ]
    starts, report = node.start(*(engine for engine, _ in expected), options=["--record", tmp_path / "recorded.kcb"])
    assert [(each["pieces"], each["hits"]) for each in starts] == [(PIECES, hits) for _, hits in expected]
    for cause in ("aten.cos", "job.shift", "0.25", "emulate_precision_casts"):
        assert any(cause in each for each in reasons(report, "miss")), reasons(report, "miss")
    # Torch says so where a graph that was tuned as it compiled lacks one of its cubins.
    assert "Failed to reload" not in node.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("source", ["remote", "bundle"])
def test_a_warm_engine_answers_as_a_cold_one_does(tmp_path, source):
    first, second = (EngineNode(tmp_path / name, remote=tmp_path / source) for name in ("first", "second"))
    (cold,), _ = first.start({"generates": True})
    if source == "bundle":
        (card := tmp_path / "card.json").write_text(json.dumps(read_profile(0)._asdict()))
        second = EngineNode(tmp_path / "third", bundle=EngineNode(tmp_path / "ci").prewarm(card))
    (warm,), _ = second.start({"generates": True})
    assert (cold["hits"], warm["hits"]) == (0, PIECES)
    # The last is the sum of the tokens' log-probabilities. Dummy weights leave the tokens too close to compare.
    assert warm["answer"][-1] == pytest.approx(cold["answer"][-1], abs=0.01)
