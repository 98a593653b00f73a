"""Kernels for AMD GPUs, which Triton compiles here with no GPU."""

import pytest

pytestmark = pytest.mark.slow

# `build` returns a digest of the code object, and whether the compiler ran.
BUILD = """
import hashlib
from triton.backends.compiler import GPUTarget

triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
hits = []

def build(arch="gfx942", **options):
    source = triton.compiler.ASTSource(scale, {"x": "*fp32", "n": "i32", "BLOCK": "constexpr"}, {"BLOCK": 128})
    kernel = triton.compile(source, target=GPUTarget("hip", arch, 64), options=options)
    return {"code": hashlib.sha256(kernel.asm["hsaco"]).hexdigest(), "is_hit": hits[-1]}
"""
ONCE = BUILD + "print(json.dumps(build()))"


def test_a_fresh_node_hits_and_an_edit_misses(fresh, cli):
    cold, node = fresh().job(ONCE), fresh()
    assert not cold["is_hit"]
    assert node.job(ONCE) == cold | {"is_hit": True}
    assert {row["target"] for row in cli("ls", *node.store, "--json") if row["name"] == "scale"} == {"gfx942"}
    node.edit("values * FACTOR", "values + FACTOR")
    edited = node.job(ONCE)
    assert not edited["is_hit"]
    assert edited["code"] != cold["code"]
    assert "values + FACTOR" in cli("why", "scale", *node.store)


def test_each_option_variable_and_architecture_misses(fresh, cli):
    code = """
knobs = [each for each in vars(type(triton.knobs.amd)).values() if isinstance(each, triton.knobs.env_base)]
switches = [each.key for each in knobs if "bool" in type(each).__name__ and "MIR" not in each.key]
built = {"plain": build(), "again": build(), "gfx90a": build("gfx90a")}
for name in switches:
    os.environ[name] = "0" if "BUFFER" in name else "1"
    built[name] = build()
    del os.environ[name]
built["waves"] = build(waves_per_eu=2)
print(json.dumps([switches, [name for name, each in built.items() if each["is_hit"]]]))
"""
    node = fresh()
    switches, hits = node.job(BUILD + code)
    assert "AMDGCN_USE_BUFFER_OPS" in switches
    assert hits == ["again"]
    said = cli("why", "scale", *node.store, "-n", "50")
    assert "AMDGCN_USE_BUFFER_OPS" in said
    assert "waves_per_eu" in said


@pytest.mark.parametrize("library", ["ocml", "asanrtl"])
def test_the_bitcode_that_triton_ships_is_in_the_key(fresh, cli, library):
    # The back end finds its bitcode beside its module. It reads a library only if a kernel calls it.
    code = f"""
import shutil
from triton.backends.amd import compiler
os.environ["TRITON_ENABLE_ASAN"] = "{int(library == "asanrtl")}"
shutil.copytree(os.path.join(os.path.dirname(compiler.__file__), "lib"), "lib")
compiler.__file__ = os.path.abspath("compiler.py")
built = [build(), build()]
with open("lib/{library}.bc", "ab") as file:
    file.write(bytes(4))
print(json.dumps([each["is_hit"] for each in (*built, build())]))
"""
    node = fresh()
    assert node.job(BUILD + code) == [False, True, False]
    assert f"library {library}" in cli("why", "scale", *node.store)
