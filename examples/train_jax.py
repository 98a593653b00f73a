"""Trains a small transformer with JAX. It knows nothing of kernelcache:

kernelcache run -- python examples/train_jax.py
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np

VOCABULARY, WIDTH, HEADS, LENGTH = 64, 64, 4, 32


def initial_weights(layers, random):
    def matrix(rows, columns):
        return random.normal(scale=rows**-0.5, size=(rows, columns)).astype(np.float32)

    shapes = {"qkv": (WIDTH, 3 * WIDTH), "out": (WIDTH, WIDTH), "up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    blocks = [{name: matrix(*shape) for name, shape in shapes.items()} for _ in range(layers)]
    return {"embedding": matrix(VOCABULARY, WIDTH), "blocks": blocks}


def loss_of(weights, tokens):
    x = weights["embedding"][tokens[:, :-1]]
    for block in weights["blocks"]:
        heads = (jax.nn.standardize(x) @ block["qkv"]).reshape(*x.shape[:2], 3 * HEADS, -1)
        attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), is_causal=True)
        x += attended.reshape(x.shape) @ block["out"]
        x += jax.nn.gelu(jax.nn.standardize(x) @ block["up"]) @ block["down"]
    scores = jax.nn.log_softmax(jax.nn.standardize(x) @ weights["embedding"].T)
    return -jnp.take_along_axis(scores, tokens[:, 1:, None], axis=-1).mean()


@jax.jit
def train_step(weights, tokens):
    loss, gradients = jax.value_and_grad(loss_of)(weights, tokens)
    return loss, jax.tree.map(lambda weight, gradient: weight - 0.1 * gradient, weights, gradients)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--batch", type=int, default=8)
    options = parser.parse_args()
    random, started = np.random.default_rng(0), time.perf_counter()
    weights = initial_weights(options.layers, random)
    for step in range(options.steps):
        # Each sequence counts upwards from a random token.
        tokens = (jnp.arange(LENGTH + 1) + random.integers(VOCABULARY, size=(options.batch, 1))) % VOCABULARY
        loss, weights = train_step(weights, tokens)
        print(f"step {step}: loss {float(loss):.6f}")
        if step == 0:
            first = time.perf_counter() - started
    print(f"first step: {first:.3f} s")


if __name__ == "__main__":
    main()
