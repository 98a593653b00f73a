"""Trains a small classifier with kernelcache, and checks its losses against plain NumPy's.

python examples/train_mlp.py            # compiles its kernels
python examples/train_mlp.py            # compiles nothing
python examples/train_mlp.py --gpu      # the same step on CuPy arrays
"""

import argparse
import math

import numpy as np

import kernelcache as kc

FEATURES, CLASSES = 20, 5
GELU_SCALE, GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def loss_and_gradients(params, x, one_hot):
    z = x @ params["w1"] + params["b1"]
    centered = z - z.mean(axis=-1, keepdims=True)
    inverse_std = 1 / np.sqrt((centered**2).mean(axis=-1, keepdims=True) + 1e-5)
    normal = centered * inverse_std
    a = normal * params["gain"] + params["shift"]
    gate = np.tanh(GELU_SCALE * (a + GELU_CUBIC * a**3))
    hidden = 0.5 * a * (1 + gate)
    logits = hidden @ params["w2"] + params["b2"]
    shifted = logits - logits.max(axis=-1, keepdims=True)
    log_p = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    loss = -(one_hot * log_p).sum() / x.shape[0]

    d_logits = (np.exp(log_p) - one_hot) / x.shape[0]
    gelu_slope = 0.5 * (1 + gate) + 0.5 * a * (1 - gate**2) * GELU_SCALE * (1 + 3 * GELU_CUBIC * a**2)
    d_a = (d_logits @ params["w2"].T) * gelu_slope
    d_normal = d_a * params["gain"]
    along_normal = (d_normal * normal).mean(axis=-1, keepdims=True)
    d_z = inverse_std * (d_normal - d_normal.mean(axis=-1, keepdims=True) - normal * along_normal)
    return loss, {
        "w1": x.T @ d_z,
        "b1": d_z.sum(axis=0),
        "gain": (d_a * normal).sum(axis=0),
        "shift": d_a.sum(axis=0),
        "w2": hidden.T @ d_logits,
        "b2": d_logits.sum(axis=0),
    }


def adam(p, g, m, v, rate, t, b1=0.9, b2=0.999):
    m[...] = b1 * m + (1 - b1) * g
    v[...] = b2 * v + (1 - b2) * g * g
    p -= rate * (m / (1 - b1**t)) / (np.sqrt(v / (1 - b2**t)) + 1e-8)


def train_step(params, moments, x, one_hot, rate, t):
    loss, gradients = loss_and_gradients(params, x, one_hot)
    for name, p in params.items():
        adam(p, gradients[name], *moments[name], rate, t)
    return loss


def train(step, xp, options):
    """Returns the loss of each step. `xp` is numpy or cupy."""
    random = np.random.default_rng(0)
    # Half a batch more than a whole number of them, so that each epoch ends on a smaller one.
    samples = 8 * options.batch + max(options.batch // 2, 2)
    x = random.standard_normal((samples, FEATURES), np.float32)
    labels = np.sin(x @ random.standard_normal((FEATURES, CLASSES)) / 4).argmax(axis=1)
    one_hot = np.eye(CLASSES, dtype=np.float32)[labels]
    initial = {
        "w1": random.standard_normal((FEATURES, options.hidden)) / math.sqrt(FEATURES),
        "b1": np.zeros(options.hidden),
        "gain": np.ones(options.hidden),
        "shift": np.zeros(options.hidden),
        "w2": random.standard_normal((options.hidden, CLASSES)) / math.sqrt(options.hidden),
        "b2": np.zeros(CLASSES),
    }
    params = {name: xp.asarray(value.astype(np.float32)) for name, value in initial.items()}
    moments = {name: (xp.zeros_like(p), xp.zeros_like(p)) for name, p in params.items()}
    x, one_hot = xp.asarray(x), xp.asarray(one_hot)
    starts = range(0, samples, options.batch)
    losses = []
    for done in range(options.steps):
        start = starts[done % len(starts)]
        batch = slice(start, start + options.batch)
        rate = 0.005 * (1 + math.cos(math.pi * done / options.steps))
        losses.append(float(step(params, moments, x[batch], one_hot[batch], rate, done + 1)))
    return losses


def compile_only(options):
    """Looks up or compiles the kernels of every step, and runs none."""
    step, entries = kc.jit(train_step), set()

    def compile_step(*arguments):
        entries.update(step.compile(*arguments, target=options.compile_only).entries)
        return 0

    train(compile_step, np, options)
    print(f"{len(entries)} kernels for {options.compile_only}; compiles: {kc.stats().compiles}")


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=positive, default=90)
    parser.add_argument("--batch", type=positive, default=64)
    parser.add_argument("--hidden", type=positive, default=128)
    parser.add_argument("--gpu", action="store_true", help="run on CuPy arrays")
    parser.add_argument("--compile-only", metavar="TARGET", help="get the kernels for a target such as sm_90")
    options = parser.parse_args()
    if options.compile_only:
        compile_only(options)
        return
    xp = np
    if options.gpu:
        try:
            import cupy as xp

            xp.cuda.runtime.getDeviceCount()
        except (ImportError, RuntimeError) as error:
            parser.error(f"--gpu needs a GPU, its driver, and kernelcache's cuda12 or cuda13 extra ({error})")

    losses = train(kc.jit(train_step), xp, options)
    reference = train(train_step, np, options)
    for done in sorted({*range(0, options.steps, 10), options.steps - 1}):
        print(f"step {done + 1:3}  loss {losses[done]:.6f}  numpy {reference[done]:.6f}")
    np.testing.assert_allclose(losses, reference, rtol=1e-4)
    difference = max(abs(ours / theirs - 1) for ours, theirs in zip(losses, reference))
    print(f"The losses match NumPy's to a relative {difference:.1e}.")
    stats = kc.stats()
    print(f"compiles: {stats.compiles}, disk hits: {stats.disk_hits}, time saved: {stats.saved_seconds:.1f} s")


if __name__ == "__main__":
    main()
