"""The JAX adapter, on fresh nodes. XLA really compiles and runs, for the CPU."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest

import kernelcache as kc
from kernelcache.entries.entry import Entry
from kernelcache.entries.key import Key
from kernelcache.integrations.jax import serializing
from kernelcache.support.blob import Blob
from tests.nodes import FreshNode, script
from tests.processes import ROOT, require
from tests.verdicts import verdicts_on

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
EXAMPLE = ROOT / "examples/train_jax.py"
SMALL = ("--steps", "3", "--layers", "1")
TINY_JOB = """
import jax, numpy as np
print(jax.jit(lambda x: jax.numpy.tanh(x @ x).sum() * 2)(np.ones((4, 4), np.float32)))
"""
# With an argument it stores another function's executable, as a compiler would that heeds what no key covers.
WRONG_JOB = """
import sys, jax, numpy as np
x = np.ones(4, np.float32)
other = jax.jit(lambda x: x.sum() * 3).lower(x).compile().runtime_executable()
if sys.argv[1:]:
    type(other).serialize = lambda _, wrong=other.serialize(): wrong
jax.jit(lambda x: x.sum() * 2)(x)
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
    jax.jit(function)(np.zeros(int(sys.argv[2])))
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
NEWER_JAX = """
from jax._src import compiler
theirs = compiler.backend_compile_and_load
compiler.backend_compile_and_load = lambda *arguments, new_input=None: theirs(*arguments)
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


def test_the_adapter_conforms(tmp_path, monkeypatch):
    # Left to choose, JAX may ask a cloud's metadata service whether there is a TPU.
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    kc.check_adapter("jax", script(tmp_path, TINY_JOB), unknown_version=NEWER_JAX)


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


@pytest.mark.interpreter
def test_a_job_is_as_without_us_and_so_is_the_folder_that_it_gave_jax(tmp_path):
    own = tmp_path / "own"

    def node(name, **options):
        made = FreshNode(tmp_path / name, HERE / "jax_job.py", remote=tmp_path / "remote", **options)
        made.environment |= {"JAX_COMPILATION_CACHE_DIR": str(own), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        return made

    without = node("alone").run(cached=False)
    assert "no_such_target" in json.loads(without)["error"]

    # JAX's folder has it all, and the node still fills the remote.
    output, cold = node("cold").run_reported()
    assert output == without
    assert (outcomes(cold)["total"], outcomes(cold)["with_callback"]) == (["miss"], ["it has host callbacks"])
    files = [path.name for path in own.rename(tmp_path / "earlier").iterdir()]

    output, warm = node("warm").run_reported()
    assert output == without
    assert (outcomes(warm)["wave"], outcomes(warm)["total"]) == (["hit", "hit"], ["hit"])
    # A callback's address is in the name of its file, where a release of JAX writes one.
    assert {name for name in files if "callback" not in name} <= {path.name for path in own.iterdir()}

    # JAX wrote that folder from our hits, and what it holds runs.
    last = node("last")
    last.environment |= {"KERNELCACHE_REMOTE": "", "QUIET": "1"}
    # JAX cannot serialize again what it has loaded from its own folder.
    Path(last.script).write_text(Path(last.script).read_text().replace('seen["reloaded"] =', "#"))
    assert json.loads(last.run(cached=False)).items() <= json.loads(without).items()


def test_a_hit_fills_jaxs_folder_by_its_first_compile_time_and_why_names_what_changed(tmp_path):
    node = FreshNode(tmp_path / "node", script(tmp_path, THRESHOLD_JOB))
    node.environment["XLA_FLAGS"] = "--xla_cpu_enable_fast_math=false"
    node.run("1", "4")
    node.environment["JAX_COMPILATION_CACHE_DIR"] = str(tmp_path / "own")
    assert outcomes(node.run_reported("1", "4")[1]) == {"slow": ["hit"], "quick": ["hit"]}
    assert {path.name.split("-")[0] for path in (tmp_path / "own").glob("jit_*")} == {"jit_slow"}
    node.environment["XLA_FLAGS"] = "--xla_cpu_enable_fast_math=true"
    node.run("2", "8")
    why = node.kernelcache("why")
    for change in ("visible 1 -> 2", "arg0 f32[4] -> f32[8]", "xla_cpu_enable_fast_math false -> true"):
        assert change in why


def test_reading_a_large_entry_leaves_no_copy_in_it():
    entry = Entry(Key({"function": "large"}, "", ""), Blob(b"machine code"))
    assert serializing.binary_of(entry) == b"machine code"
    assert "binary" not in vars(entry)


@pytest.mark.interpreter
def test_a_pass_that_was_registered_before_install_still_runs(tmp_path):
    require(Path(find_spec("jax").origin).with_name("extend").joinpath("xla.py").exists(), "this JAX has no passes")
    node = FreshNode(tmp_path / "node", script(tmp_path, PASS_JOB))
    assert [node.run(cached=False) for _ in range(2)] == ["False 0\n", "False 1\n"]
    registration = 'xla.register_hlo_module_transformation(passed.append, name="noting", platforms="cpu")'
    Path(node.script).write_text(PASS_JOB.replace("# PASS", registration))
    assert node.run(cached=False) == "True 0\n"


def test_after_a_fault_jaxs_folder_is_still_not_trusted(tmp_path):
    job = """
import sys, jax, numpy as np, kernelcache as kc
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
served = []
jax.monitoring.register_event_listener(lambda event, **_: served.append(event.endswith("/cache_hits")))
kc.Adapter("jax").fail(OSError("a fault"))
for _ in range(2):
    jax.jit(lambda x: x + 1)(np.ones(2))
print(any(served))
"""
    assert FreshNode(tmp_path / "node", script(tmp_path, job)).run(tmp_path / "jax") == "False\n"
    assert list((tmp_path / "jax").iterdir())


def test_how_a_custom_call_is_partitioned_is_in_the_key(tmp_path):
    node = FreshNode(tmp_path / "node", script(tmp_path, SPLIT_JOB))
    # JAX 0.12 gathers the input either way.
    assert [node.run("by batch"), node.run()] == [node.run("by batch", cached=False), "True\n"]


def test_verify_names_a_wrong_executable(tmp_path):
    node = FreshNode(tmp_path / "node", script(tmp_path, WRONG_JOB))
    node.run("wrongly")
    assert verdicts_on(node) == (1, [1, 1, 0])
    assert re.search(r"(?s)differs: jit__lambda.*constant\(3\).*constant\(2\)", node.stderr)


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
    causes = {each["name"]: each["cause"] for each in report["events"]}
    assert (causes["jit_off"], causes["jit_pgle"]) == ("turned_off", "unsupported")
    assert found["inspect"] == ["the compiler calls back into Python for it"] * 2
    assert found["unloadable"] == ["miss", "miss"]
    assert node.stderr.count("does not load") == 1
    assert found["fault"] == ["the adapter failed"] * 2
    assert node.stderr.count("KERNELCACHE_ADAPTERS=-jax") == 1
    if has_passes:
        assert found["passes"] == ["miss", "a compiler pass that is written in Python has been registered"]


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
