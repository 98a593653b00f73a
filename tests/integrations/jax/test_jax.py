"""The JAX adapter, on fresh nodes. XLA really compiles and runs, for the CPU."""

import dataclasses
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest

from kernelcache.entries.entry import Entry
from kernelcache.entries.key import Key
from kernelcache.integrations.jax import serializing
from kernelcache.support.blob import Blob
from tests.artifacts import entries_in, write_bundle
from tests.nodes import FreshNode, script
from tests.processes import ROOT, require

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
EXAMPLE = ROOT / "examples/train_jax.py"
SMALL = ("--steps", "3", "--layers", "1")
TINY_JOB = """
import sys, jax, numpy as np
print(jax.jit(lambda x: x.sum() * 2)(np.ones(int(sys.argv[1]), np.float32)))
"""
# The entry of `slow` says that it took longer to compile than JAX's threshold. No real compile or hit does.
THRESHOLD_JOB = """
import sys, jax, numpy as np
from kernelcache.cache.open_miss import OpenMiss
jax.config.update("jax_num_cpu_devices", int(sys.argv[1]))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 1000)

def slow(x):
    return x + 1

def quick(x):
    return x + 2

for function, seconds in ((slow, 2000.0), (quick, 1.0)):
    OpenMiss.seconds = lambda _: seconds
    jax.jit(function)(np.zeros(4))
"""
PALLAS_JOB = """
import jax, numpy as np
from jax.experimental import pallas

def digest_in(folder):
    exec(compile("def double(x, out): out[...] = x[...] * 2", f"/{folder}/model.py", "exec"), names := {})
    x = jax.ShapeDtypeStruct((8, 128), np.float32)
    lowered = jax.jit(pallas.pallas_call(names["double"], out_shape=x)).trace(x).lower(lowering_platforms=("tpu",))
    return hash(lowered.as_text())

for pattern in (None, ".*/"):
    jax.config.update("jax_hlo_source_file_canonicalization_regex", pattern)
    print(len({digest_in(folder) for folder in ("here", "there")}))
"""
# All three processes ask for each executable at the same moment.
RACING_JOB = """
import pathlib, sys, time, jax, numpy as np
arrived = pathlib.Path(sys.argv[1])
for number, function in enumerate((jax.numpy.sin, jax.numpy.cumsum)):
    lowered = jax.jit(function).lower(np.zeros(4))
    (arrived / f"{number} {sys.argv[2]}").touch()
    while len(list(arrived.glob(f"{number} *"))) < 3:
        time.sleep(0.001)
    print(lowered.compile()(np.zeros(4)))
"""
RANK_JOB = """
import sys, jax, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
address, rank = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate")

# Gloo would otherwise listen on the address of the machine's name.
from jax._src.lib import _jax
make = _jax.make_gloo_tcp_collectives
_jax.make_gloo_tcp_collectives = lambda **options: make(**options, hostname="127.0.0.1")

def local(x):
    return x + 1

def across(x):
    return x.sum()

mine = np.asarray(jax.jit(local)(np.full(2, rank, np.float32)))
whole = jax.make_array_from_process_local_data(NamedSharding(Mesh(jax.devices(), "x"), PartitionSpec("x")), mine)
print("sum", jax.jit(across)(whole))
"""
PASS_JOB = """
import sys, jax, numpy as np
from jax.extend import xla
passed = []
# PASS
import kernelcache
kernelcache.install()
jax.jit(lambda x: x + 1)(np.ones(2))
print(any(b"add" in module for module in passed), kernelcache.stats().disk_hits)
"""
# LAPACK's Cholesky under a name of the program's own.
SPLIT_JOB = """
import sys, jax, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxlib import lapack
jax.config.update("jax_num_cpu_devices", 2)
lapack.prepare_lapack_call("potrf_ffi", np.float32)
handlers = {name: handler for name, handler, _ in lapack.registrations()["cpu"]}
jax.ffi.register_ffi_target("mine", handlers["lapack_spotrf_ffi"])
jax.config.update("jax_use_shardy_partitioner", False)
if sys.argv[1:]:
    jax.ffi.register_ffi_target_as_batch_partitionable("mine")

def factor(x):
    call = jax.ffi.ffi_call("mine", [x, jax.ShapeDtypeStruct((2,), np.int32)])
    with jax.experimental.xla_metadata.set_xla_metadata(num_batch_dims="1"):
        return call(x, uplo=np.uint8(ord("L")))

import jax.experimental.xla_metadata
x = jax.device_put(np.ones((2, 1, 1), np.float32), NamedSharding(Mesh(jax.devices(), "x"), PartitionSpec("x")))
print("all-gather" in jax.jit(factor).lower(x).compile().as_text())
"""
CHANGED_SEAM = """
import jax, numpy as np, kernelcache as kc
from jax._src import compiler
theirs = compiler.backend_compile_and_load
changed = compiler.backend_compile_and_load = lambda *arguments, new_input=None: theirs(*arguments)
read = compiler._cache_read
kc.install()
print(jax.jit(lambda x: x + 1)(1), compiler.backend_compile_and_load is changed, compiler._cache_read is read)
"""


@pytest.fixture(autouse=True)
def _has_jax():
    require(find_spec("jax"), "JAX is missing; `make test-frameworks` installs it")


def outcomes(report):
    """Maps each function's name to the outcomes of its compiles, in order. A bypass is given by its reason.

    A report leaves out hits in the process's own memory.
    """
    found = {}
    for event in report["events"]:
        outcome = event["reason"] if event["outcome"] == "bypass" else event["outcome"]
        found.setdefault(event["name"].removeprefix("jit_"), []).extend([outcome] * event["times"])
    return found


def train_cold_then_warm(tmp_path, platform):
    first = FreshNode(tmp_path / "first", EXAMPLE, remote=tmp_path / "remote")
    second = FreshNode(tmp_path / "second node", EXAMPLE, remote=tmp_path / "remote", strict=True)
    second.move_the_environment()
    # JAX puts this path in its compile options.
    second.environment["JAX_COMPILATION_CACHE_DIR"] = str(second.root / "own")
    for node in (first, second):
        node.environment["JAX_PLATFORMS"] = platform
    (cold_output, cold), (warm_output, warm) = first.run_reported(*SMALL), second.run_reported(*SMALL)
    assert outcomes(cold)["train_step"] == ["miss"]
    assert (warm["hits"], warm["misses"], warm["bypassed"]) == (cold["hits"] + cold["misses"], 0, 0)
    assert {event["origin"] for event in warm["events"]} == {"jax"}
    return cold_output.splitlines()[:-1], warm_output.splitlines()[:-1]


def test_the_training_example_compiles_nothing_on_a_fresh_node(tmp_path):
    assert not re.search("(import|from) kernelcache", EXAMPLE.read_text())
    cold, warm = train_cold_then_warm(tmp_path, "cpu")
    assert len(cold) == 3
    assert warm == cold


@pytest.mark.gpu
def test_the_training_example_compiles_nothing_on_a_fresh_node_with_a_gpu(cupy_on_gpu, tmp_path):
    if not (find_spec("jax_cuda12_plugin") or find_spec("jax_cuda13_plugin")):
        pytest.skip("JAX's CUDA plugin is missing")
    cold, warm = ([float(line.split()[-1]) for line in lines] for lines in train_cold_then_warm(tmp_path, "cuda"))
    # The gradient of an embedding is summed by atomics.
    assert warm == pytest.approx(cold, rel=1e-3)


def test_why_names_a_changed_shape_and_a_changed_flag(tmp_path):
    node = FreshNode(tmp_path / "node", script(tmp_path, TINY_JOB))
    node.environment["XLA_FLAGS"] = "--xla_cpu_enable_fast_math=false"
    node.run("4")
    node.run("8")
    assert "arg0 f32[4] -> f32[8]" in node.kernelcache("why")
    node.environment["XLA_FLAGS"] = "--xla_cpu_enable_fast_math=true"
    node.run("8")
    assert "xla_cpu_enable_fast_math false -> true" in node.kernelcache("why")


@pytest.mark.interpreter
def test_a_job_is_as_without_us_and_so_is_the_folder_that_it_gave_jax(tmp_path):
    own = tmp_path / "own"

    def node(name, **options):
        made = FreshNode(tmp_path / name, HERE / "jax_job.py", remote=tmp_path / "remote", **options)
        made.environment |= {"JAX_COMPILATION_CACHE_DIR": str(own), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        return made

    def files_moved_to(name):
        return sorted(path.name for path in own.rename(tmp_path / name).iterdir())

    without = node("alone").run(cached=False)
    files = files_moved_to("of alone")
    assert "no_such_target" in json.loads(without)["error"]

    output, cold = node("cold").run_reported()
    assert output == without
    assert outcomes(cold)["with_callback"] == ["it has host callbacks"]
    # A callback's address is in the name of its file, where a release of JAX writes one.
    assert [name.split("-")[0] for name in files_moved_to("of cold")] == [name.split("-")[0] for name in files]

    output, warm = node("warm").run_reported()
    assert output == without
    assert (outcomes(warm)["wave"], outcomes(warm)["total"]) == (["hit", "hit"], ["hit"])
    assert {name for name in files if "callback" not in name} <= {path.name for path in own.iterdir()}

    # JAX wrote that folder from our hits, and what it holds runs.
    last = node("last")
    last.environment |= {"KERNELCACHE_REMOTE": "", "QUIET": "1"}
    # JAX cannot serialize again what it has loaded from its own folder.
    Path(last.script).write_text(Path(last.script).read_text().replace('seen["reloaded"] =', "#"))
    assert json.loads(last.run(cached=False)).items() <= json.loads(without).items()


def test_a_hit_fills_jaxs_folder_by_its_first_compile_time_and_why_names_the_visible_devices(tmp_path):
    node = FreshNode(tmp_path / "node", script(tmp_path, THRESHOLD_JOB))
    node.run("1")
    node.environment["JAX_COMPILATION_CACHE_DIR"] = str(tmp_path / "own")
    assert outcomes(node.run_reported("1")[1]) == {"slow": ["hit"], "quick": ["hit"]}
    assert {path.name.split("-")[0] for path in (tmp_path / "own").glob("jit_*")} == {"jit_slow"}
    node.run("2")
    assert "visible 1 -> 2" in node.kernelcache("why")


def test_a_pallas_kernel_holds_its_folder_unless_the_documented_setting_removes_it(tmp_path):
    assert FreshNode(tmp_path / "node", script(tmp_path, PALLAS_JOB)).run(cached=False) == "2\n1\n"


def test_reading_a_large_entry_leaves_no_copy_in_it():
    entry = Entry(Key({"function": "large"}, "", ""), Blob(b"machine code"))
    assert serializing.binary_of(entry) == b"machine code"
    assert "binary" not in vars(entry)


def test_a_recording_holds_what_jax_has_in_its_own_folder(tmp_path):
    node = FreshNode(tmp_path / "node", script(tmp_path, TINY_JOB))
    node.environment["JAX_COMPILATION_CACHE_DIR"] = str(tmp_path / "own")
    node.environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    node.run("4", cached=False)
    node.kernelcache("prewarm", "--target", "cpu", "-o", tmp_path / "job.kcb", "--", node.python, node.script, "4")
    fresh = FreshNode(tmp_path / "fresh", node.script, strict=True)
    fresh.environment["KERNELCACHE_BUNDLES"] = str(tmp_path / "job.kcb")
    assert fresh.run("4") == "8.0\n"


def test_a_node_whose_own_folder_is_warm_fills_a_remote(tmp_path):
    node = FreshNode(tmp_path / "node", script(tmp_path, TINY_JOB), remote=tmp_path / "remote")
    node.environment["JAX_COMPILATION_CACHE_DIR"] = str(tmp_path / "own")
    node.environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    node.run("4", cached=False)
    node.run("4")
    assert FreshNode(tmp_path / "fresh", node.script, remote=tmp_path / "remote", strict=True).run("4") == "8.0\n"


@pytest.mark.interpreter
def test_a_pass_that_was_registered_before_install_still_runs(tmp_path):
    require(Path(find_spec("jax").origin).with_name("extend").joinpath("xla.py").exists(), "this JAX has no passes")
    node = FreshNode(tmp_path / "node", script(tmp_path, PASS_JOB))
    assert [node.run(cached=False) for _ in range(2)] == ["False 0\n", "False 1\n"]
    registration = 'xla.register_hlo_module_transformation(passed.append, name="noting", platforms="cpu")'
    Path(node.script).write_text(PASS_JOB.replace("# PASS", registration))
    assert node.run(cached=False) == "True 0\n"


def test_how_a_custom_call_is_partitioned_is_in_the_key(tmp_path):
    node = FreshNode(tmp_path / "node", script(tmp_path, SPLIT_JOB))
    # JAX 0.12 gathers the input either way.
    assert [node.run("by batch"), node.run()] == [node.run("by batch", cached=False), "True\n"]


def test_verify_passes_at_another_path_and_names_a_wrong_executable(tmp_path):
    def verified(node, *arguments):
        node.kernelcache("run", "--verify", "--report", tmp_path / "r.json", "--", node.python, node.script, *arguments)
        return json.loads((tmp_path / "r.json").read_text())["verify"]

    first, second = (FreshNode(tmp_path / name, EXAMPLE, remote=tmp_path / "remote") for name in ("a", "longer"))
    first.run(*SMALL)
    found = verified(second, *SMALL)
    assert (found["same"] > 0, found["different"], found["not_compared"]) == (True, 0, 0)

    node, stored = FreshNode(tmp_path / "tiny", script(tmp_path, TINY_JOB)), []
    for factor in "32":
        Path(node.script).write_text(TINY_JOB.replace("* 2", f"* {factor}"))
        node.kernelcache("run", "--record", tmp_path / "r.kcb", "--", node.python, node.script, "4")
        stored += entries_in(tmp_path / "r.kcb")
    write_bundle(tmp_path / "wrong.kcb", [dataclasses.replace(stored[1], binary=stored[0].binary)])
    node.environment |= {"KERNELCACHE_BUNDLES": str(tmp_path / "wrong.kcb"), "KERNELCACHE_DIR": str(tmp_path / "empty")}
    with pytest.raises(AssertionError, match=r"(?s)differs: jit__lambda.*constant\(3\).*constant\(2\)"):
        verified(node, "4")


def test_what_changes_the_key_what_does_not_and_what_is_left_to_jax(tmp_path):
    node = FreshNode(tmp_path / "node", HERE / "jax_cases.py")
    has_passes = Path(find_spec("jax").origin).with_name("_src").joinpath("xla_transform.py").exists()
    _, report = node.run_reported(*["with passes"] if has_passes else [])
    found = outcomes(report)
    assert found["same"] == found["place"] == ["miss"]
    assert found["constant"] == found["dtype"] == found["option"] == found["cores"] == ["miss", "miss"]
    assert found["file"] == ["miss", "miss"]
    assert found["dump"][0] == "xla_dump_to asks for files that only a compile writes"
    assert found["pgle"] == ["it uses profile-guided optimization (PGLE)"]
    assert found["off"] == ["jax_enable_compilation_cache is off"]
    assert found["inspect"] == ["the compiler calls back into Python for it"] * 2
    assert found["unloadable"] == ["miss", "miss"]
    assert node.stderr.count("does not load") == 1
    assert found["fault"] == ["the adapter failed"] * 2
    assert node.stderr.count("KERNELCACHE_ADAPTERS=-jax") == 1
    if has_passes:
        assert found["passes"] == ["miss", "a compiler pass that is written in Python has been registered"]


def test_three_racing_processes_compile_each_executable_once(tmp_path):
    node = FreshNode(tmp_path / "node", script(tmp_path, RACING_JOB))
    (arrived := tmp_path / "arrived").mkdir()
    with ThreadPoolExecutor(3) as pool:
        outputs = set(pool.map(lambda rank: node.run(arrived, rank), range(3)))
    assert outputs == {"[0. 0. 0. 0.]\n" * 2}
    stats = node.stats()
    assert (stats["compiles"], stats["disk_hits"]) == (2, 4)


def test_a_warm_and_a_cold_process_of_one_job_both_finish(tmp_path):
    job = script(tmp_path, RANK_JOB)

    def run_together(*nodes):
        with socket.create_server(("127.0.0.1", 0)) as unused:
            address = f"127.0.0.1:{unused.getsockname()[1]}"
        with ThreadPoolExecutor(2) as pool:
            outputs, reports = zip(*pool.map(lambda rank: nodes[rank].run_reported(address, rank), range(2)))
        assert [output.splitlines()[-1] for output in outputs] == ["sum 6.0"] * 2
        return list(map(outcomes, reports))

    first = FreshNode(tmp_path / "first", job)
    run_together(first, FreshNode(tmp_path / "second", job))
    warm, cold = run_together(first, FreshNode(tmp_path / "third", job))
    assert (warm["local"], cold["local"]) == (["hit"], ["miss"])
    assert warm["across"] == cold["across"] == ["it is compiled across processes"]


def test_an_unknown_seam_costs_one_warning_and_nothing_is_patched(tmp_path):
    node = FreshNode(tmp_path / "node", script(tmp_path, CHANGED_SEAM), strict=True)
    assert node.run(cached=False) == "2 True True\n"
    assert node.stderr.count("jax keeps its own cache: compiler.backend_compile_and_load of JAX") == 1
