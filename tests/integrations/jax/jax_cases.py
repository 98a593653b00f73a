"""Compiles small functions under many conditions in one process. Each function is named for its case."""

import os
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import config
from jax.experimental import pallas
from jax.sharding import Mesh, NamedSharding, PartitionSpec

jax.config.update("jax_num_cpu_devices", 2)
x = np.arange(8, dtype=np.float32)


def run(name, function=jnp.sin, argument=x, **options):
    def named(x):
        return function(x)

    named.__name__ = name
    return jax.jit(named, compiler_options=options)(argument)


def twice(name, **options):
    run(name, **options)
    run(name, **options)


twice("same")
run("constant", lambda x: x + 1)
assert run("constant", lambda x: x + 2)[0] == 2
run("dtype")
run("dtype", argument=x.astype(np.float16))
run("option")
run("option", xla_cpu_enable_fast_math=True)

run("cores")
every_core = os.sched_getaffinity(0)
# This is replaced, and not set, so that a machine with one core passes too.
os.sched_getaffinity, real = lambda _: every_core | {4096}, os.sched_getaffinity
run("cores")
os.sched_getaffinity = real

results = Path(sys.argv[0]).with_name("results.textproto")
for text, path in (("a", results), ("a", results.with_name("moved.textproto")), ("b", results)):
    path.write_text(text)
    run("file", xla_gpu_load_autotune_results_from=str(path))
for folder in ("one", "another"):
    run("place", xla_gpu_per_fusion_autotune_cache_dir=str(results.with_name(folder)))

twice("dump", xla_dump_to=str(results.with_name("dump")))
assert list(results.with_name("dump").iterdir())
with config.enable_pgle(True):
    run("pgle")
with config.enable_compilation_cache(False):
    run("off")
inspected, sharded = [], jax.device_put(x, NamedSharding(Mesh(jax.devices(), "x"), PartitionSpec("x")))
twice(
    "inspect", function=lambda x: jax.debug.inspect_array_sharding(x, callback=inspected.append) or x, argument=sharded
)
assert len(inspected) == 2

# An entry with a sound checksum that XLA refuses.
executable_type = type(jax.jit(jnp.cos).lower(x).compile().runtime_executable())
executable_type.serialize, real = lambda _: b"not an executable", executable_type.serialize
run("unloadable")
executable_type.serialize = real
np.testing.assert_allclose(run("unloadable"), np.sin(x), rtol=1e-6)
run("unloadable")


def pallas_text_in(folder):
    exec(compile("def double(x, out): out[...] = x[...] * 2", f"/{folder}/model.py", "exec"), names := {})
    block = jax.ShapeDtypeStruct((8, 128), np.float32)
    call = jax.jit(pallas.pallas_call(names["double"], out_shape=block))
    return call.trace(block).lower(lowering_platforms=("tpu",)).as_text()


# A Pallas kernel holds its folder, unless the setting that the docs give removes it.
for pattern, texts in ((None, 2), (".*/", 1)):
    with config.hlo_source_file_canonicalization_regex(pattern):
        assert len({pallas_text_in(folder) for folder in ("here", "there")}) == texts

if sys.argv[1:] == ["with passes"]:
    from jax.extend import xla

    run("passes")
    passed = []
    xla.register_hlo_module_transformation(lambda module, **_: passed.append(module), name="noting", platforms="cpu")
    run("passes")
    assert passed

# Last, since the adapter shares nothing after it.
from kernelcache.integrations.jax import hooks  # noqa: E402

hooks._check_can_cache, real = lambda *_: 1 / 0, hooks._check_can_cache
np.testing.assert_allclose(run("fault"), np.sin(x), rtol=1e-6)
hooks._check_can_cache = real
run("fault")
