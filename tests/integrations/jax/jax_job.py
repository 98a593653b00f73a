"""Uses JAX in each way that its adapter must not disturb, and prints what it saw as JSON."""

import json
import os

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import serialize_executable
from jax.sharding import Mesh, NamedSharding, PartitionSpec

jax.config.update("jax_num_cpu_devices", 2)
x, seen = np.arange(8, dtype=np.float32), {}


def wave(x):
    return jnp.sin(x) * 2


def total(x):
    return x.sum()


def with_callback(x):
    return jax.pure_callback(np.cos, x, x)


def with_unknown_call(x):
    return jax.ffi.ffi_call("no_such_target", jax.ShapeDtypeStruct(x.shape, x.dtype))(x)


compiled = jax.jit(wave).lower(x).compile()
seen["result"] = compiled(x).tolist()
seen["flops"] = compiled.cost_analysis()["flops"]
saved = serialize_executable.serialize(compiled)
seen["reloaded"] = serialize_executable.deserialize_and_load(*saved, execution_devices=jax.devices()[:1])(x).tolist()
second = jax.jit(wave)(jax.device_put(x, jax.devices()[1]))
seen["on the second device"] = [second.tolist(), second.device.id]
sharded = jax.device_put(x, NamedSharding(Mesh(jax.devices(), "x"), PartitionSpec("x")))
seen["sharded"] = float(jax.jit(total)(sharded))
if "QUIET" not in os.environ:
    seen["callback"] = jax.jit(with_callback)(x).tolist()
    try:
        jax.jit(with_unknown_call)(x)
    except jax.errors.JaxRuntimeError as error:
        seen["error"] = str(error)
print(json.dumps(seen))
