"""torch.compile's C++ kernels, and max-autotune on the CPU."""

import subprocess
from pathlib import Path

import pytest

from tests.integrations.inductor.torch_nodes import ForkedNode

pytestmark = pytest.mark.slow

SCALE = """
def scale(x):
    return x * 2 + 1

if "disabled" in sys.argv:
    config.force_disable_caches = True
x = torch.arange(64.0)
report(is_right=torch.equal(torch.compile(scale)(x), scale(x)), config=config.get_hash().hex())
"""
KERNEL = "cpp_fused_add_mul_0 in scale (forward)"
# A header for vector instructions takes longer to precompile than a few kernels take without it.
VECTORIZED = "config.cpp.vec_isa_ok, config.cpp_cache_precompile_headers = True, False\n"


def test_torch_has_the_same_keys_settings_counters_and_files_as_without_us(tmp_path):
    first, alone = (ForkedNode(tmp_path / name, SCALE) for name in ("first", "alone"))
    builds = first.log_builds()
    assert alone.report(cached=False) == first.report()
    assert "/precompiled_headers/" in next(line for line in builds.read_text().splitlines() if ".main.so" in line)

    def layout(files):
        # A stored graph is named by the hash of its pickle, which holds times.
        paths = ("/".join(path.parts[path.parts.index("tmp", 2) + 2 :]) for path in files)
        return sorted(
            path.rpartition("/")[0] if path.startswith(("fxgraph", "aotautograd")) else path for path in paths
        )

    assert layout(alone.torch_files()) == layout(first.torch_files())
    assert first.names() == [KERNEL, "scale (autograd)", "scale (forward)"]

    # Nothing says how that node built them, so it builds them again, and can then share them.
    assert alone.report()["is_right"]
    assert alone.names() == first.names()


def test_a_graph_is_not_used_with_another_instruction_set(tmp_path):
    node = ForkedNode(tmp_path / "node", VECTORIZED + SCALE, remote=tmp_path / "remote")
    node.run()
    # Under torch's key alone, a graph for 16 lanes is then built with 8, and half of its results are wrong.
    has_avx512 = "avx512vl" in Path("/proc/cpuinfo").read_text()
    node.environment["ATEN_CPU_CAPABILITY"] = "avx2" if has_avx512 else "default"
    assert node.report().items() >= {"is_right": True, "fxgraph_cache_miss": 1}.items()
    assert "cpu  " in node.kernelcache("why", "--remote", "scale (forward)")


@pytest.fixture
def remote(tmp_path):
    """One that has the job's graph and its kernel."""
    ForkedNode(tmp_path / "first", SCALE, remote=tmp_path / "remote").run()
    return tmp_path / "remote"


def test_force_disable_caches_builds_everything(remote, tmp_path):
    node = ForkedNode(tmp_path / "node", SCALE, remote=remote)
    builds = node.log_builds()
    assert node.report("disabled")["is_right"]
    assert ".main.so" in builds.read_text()
    assert node.names() == []


def test_a_library_that_does_not_load_here_is_built_again(tmp_path):
    code = """
    import ctypes
    from torch._inductor.codecache import CppCodeCache
    ctypes.CDLL(os.path.join(os.environ["LIBRARY_PATH"], "libelsewhere.so"))
    source = 'extern "C" int elsewhere(); extern "C" int answer() { return elsewhere(); }'
    report(answer=CppCodeCache.load(source, extra_flags=["-Wl,--no-as-needed", "-lelsewhere"]).answer())
    """
    for answer in (1, 2):
        # Each node has its own version of a library that the kernel is linked against.
        node = ForkedNode(tmp_path / str(answer), code, remote=tmp_path / "remote")
        versioned = f"libelsewhere.so.{answer}"
        build = ["gcc", "-shared", "-fPIC", "-xc", "-", f"-Wl,-soname,{versioned}", "-o", node.root / versioned]
        subprocess.run(build, input=f"int elsewhere() {{ return {answer}; }}", text=True, check=True)
        (node.root / "libelsewhere.so").symlink_to(versioned)
        node.environment["LIBRARY_PATH"] = str(node.root)
        assert node.report()["answer"] == answer
    assert "libelsewhere.so.1: cannot open" in node.stderr


def test_a_header_of_the_users_is_never_stale(tmp_path):
    code = """
    from torch._inductor.codecache import CppCodeCache
    source = '#include "answer.h"\\nextern "C" int answer() { return ANSWER; }'
    report(answer=CppCodeCache.load(source, extra_flags=[f"-I{sys.argv[1]}"]).answer())
    """
    for answer in (1, 2):
        (tmp_path / "answer.h").write_text(f"#define ANSWER {answer}")
        node = ForkedNode(tmp_path / str(answer), code, remote=tmp_path / "remote")
        assert node.report(tmp_path)["answer"] == answer
        assert node.stats()["bypassed"] == 1


def test_an_edit_to_a_header_that_a_kernel_reaches_is_seen(tmp_path):
    code = """
    from torch._inductor.codecache import CppCodeCache
    report(answer=CppCodeCache.load('#include <outer.h>\\nextern "C" int answer() { return ANSWER; }').answer())
    """
    (tmp_path / "outer.h").write_text('#include "inner.h"')
    for answer in (1, 2):
        (tmp_path / "inner.h").write_text(f"#define ANSWER {answer}")
        node = ForkedNode(tmp_path / str(answer), code, remote=tmp_path / "remote")
        node.environment["CPATH"] = str(tmp_path)
        assert node.report()["answer"] == answer


def test_a_kernel_is_not_shared_with_flags_that_may_name_files(tmp_path):
    code = """
    from torch._inductor.codecache import CppCodeCache
    from torch.utils._config_module import Config, _ConfigEntry
    # Before 2.16, torch lacks the setting.
    config._config.setdefault("cpp.extra_cflags", _ConfigEntry(Config(default=[]), "cpp.extra_cflags"))
    config.cpp.extra_cflags = ["-Iheaders"]
    report(answer=CppCodeCache.load('extern "C" int answer() { return 1; }').answer())
    """
    node = ForkedNode(tmp_path / "node", code, remote=tmp_path / "remote")
    assert (node.report()["answer"], node.stats()["bypassed"]) == (1, 1)


def test_verify_builds_the_kernel_again_at_other_paths_and_finds_it_the_same(remote, tmp_path):
    node = ForkedNode(tmp_path / "a-node-with-a-longer-path", SCALE, remote=remote)
    node.kernelcache("run", "--verify", "--require-warm", "--", node.python, node.script)
    assert "3 same, 0 different, 0 not compared" in node.stderr


def test_max_autotunes_timings_are_shared(tmp_path):
    code = f"""
    {VECTORIZED}
    config.freezing = True
    # Without its graph, the second node must choose again.
    config.fx_graph_cache = False
    torch.manual_seed(0)
    with torch.no_grad():
        torch.compile(torch.nn.Linear(64, 64), mode="max-autotune")(torch.ones(16, 64))
    report()
    """
    cold, warm = (ForkedNode(tmp_path / name, code, remote=tmp_path / "remote") for name in ("cold", "warm"))
    assert cold.report()["select_algorithm_autotune"] == 1
    builds = warm.log_builds()
    assert "select_algorithm_autotune" not in warm.report()
    assert builds.read_text() == ""
