"""Trains a small GPT, written in plain NumPy, with kernelcache, and checks its losses against NumPy's own.

python examples/train_gpt.py                  # compiles its kernels; a second run compiles nothing
python examples/train_gpt.py --gpu            # the same step on CuPy arrays
python examples/train_gpt.py --bfloat16       # the forward pass alone, on bfloat16 torch tensors
kernelcache prewarm --target sm_90 -- python examples/train_gpt.py --tiny
"""

import argparse
import math
import statistics
import time

import numpy as np

import kernelcache as kc

GELU_SCALE, GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
# No size is 1, since an axis of size 1 takes other kernels.
TINY = {"steps": 1, "batch": 2, "length": 3, "heads": 2, "width": 4, "vocabulary": 5}


def linear(x, p):
    # NumPy gives float32 for a product of bfloat16 matrices.
    return (x @ p["w"]).astype(x.dtype, copy=False) + p["b"]


def linear_backward(dy, x, p):
    rows, dy_rows = x.reshape(-1, x.shape[-1]), dy.reshape(-1, dy.shape[-1])
    return dy @ p["w"].T, {"w": rows.T @ dy_rows, "b": dy_rows.sum(axis=0)}


def layernorm(x, p):
    centered = x - x.mean(axis=-1, keepdims=True)
    inverse_std = 1 / np.sqrt((centered**2).mean(axis=-1, keepdims=True) + 1e-5)
    normal = centered * inverse_std
    return (normal * p["gain"] + p["shift"]).astype(x.dtype, copy=False), (normal, inverse_std)


def layernorm_backward(dy, saved, p):
    normal, inverse_std = saved
    d_normal = dy * p["gain"]
    along_normal = (d_normal * normal).mean(axis=-1, keepdims=True)
    dx = inverse_std * (d_normal - d_normal.mean(axis=-1, keepdims=True) - normal * along_normal)
    return dx, {"gain": (dy * normal).sum(axis=(0, 1)), "shift": dy.sum(axis=(0, 1))}


def gelu(x):
    gate = np.tanh(GELU_SCALE * (x + GELU_CUBIC * x**3))
    return (0.5 * x * (1 + gate)).astype(x.dtype, copy=False), gate


def gelu_backward(dy, x, gate):
    return dy * 0.5 * (1 + gate + x * (1 - gate**2) * GELU_SCALE * (1 + 3 * GELU_CUBIC * x**2))


def softmax(x):
    exps = np.exp(x - x.max(axis=-1, keepdims=True))
    return exps / exps.sum(axis=-1, keepdims=True)


def split_heads(x, heads):
    batch, length, width = x.shape
    return x.reshape(batch, length, heads, width // heads).transpose(0, 2, 1, 3)


def merge_heads(x):
    batch, heads, length, size = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, length, heads * size)


def attention(qkv, heads):
    q, k, v = (split_heads(part, heads) for part in np.split(qkv, 3, axis=-1))
    scores = q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])
    causal = np.tri(q.shape[-2], dtype=bool, like=qkv)
    weights = softmax(np.where(causal, scores, -np.inf))
    return merge_heads(weights @ v).astype(qkv.dtype, copy=False), (q, k, v, weights)


def attention_backward(dy, saved):
    q, k, v, weights = saved
    d_mixed = split_heads(dy, q.shape[1])
    d_weights = d_mixed @ v.swapaxes(-1, -2)
    d_scores = weights * (d_weights - (d_weights * weights).sum(axis=-1, keepdims=True)) / math.sqrt(q.shape[-1])
    parts = d_scores @ k, d_scores.swapaxes(-1, -2) @ q, weights.swapaxes(-1, -2) @ d_mixed
    return np.concatenate([merge_heads(part) for part in parts], axis=-1)


def block(x, p, heads):
    """Returns a block's output, and what its backward pass needs."""
    a, norm1 = layernorm(x, p["norm1"])
    mixed, attended = attention(linear(a, p["qkv"]), heads)
    x = x + linear(mixed, p["out"])
    b, norm2 = layernorm(x, p["norm2"])
    wide = linear(b, p["up"])
    hidden, gate = gelu(wide)
    return x + linear(hidden, p["down"]), (a, norm1, mixed, attended, b, norm2, wide, hidden, gate)


def block_backward(dx, saved, p):
    a, norm1, mixed, attended, b, norm2, wide, hidden, gate = saved
    grads = {}
    d_hidden, grads["down"] = linear_backward(dx, hidden, p["down"])
    d_b, grads["up"] = linear_backward(gelu_backward(d_hidden, wide, gate), b, p["up"])
    d_branch, grads["norm2"] = layernorm_backward(d_b, norm2, p["norm2"])
    dx = dx + d_branch
    d_mixed, grads["out"] = linear_backward(dx, mixed, p["out"])
    d_a, grads["qkv"] = linear_backward(attention_backward(d_mixed, attended), a, p["qkv"])
    d_branch, grads["norm1"] = layernorm_backward(d_a, norm1, p["norm1"])
    return dx + d_branch, grads


def forward(params, tokens, heads):
    """Returns the logits of each next token, and what the backward pass needs."""
    x = params["tokens"][tokens] + params["places"][: tokens.shape[1]]
    saved = []
    for p in params["blocks"]:
        x, kept = block(x, p, heads)
        saved.append(kept)
    x, norm = layernorm(x, params["norm"])
    return linear(x, params["head"]), (saved, x, norm)


def loss_and_gradients(params, tokens, labels, heads):
    logits, (saved, x, norm) = forward(params, tokens, heads)
    p = softmax(logits.reshape(-1, logits.shape[-1]))
    rows, labels = np.arange(len(p), like=p), labels.reshape(-1)
    loss = -np.log(p[rows, labels]).mean()
    p[rows, labels] -= 1

    grads = {"blocks": []}
    dx, grads["head"] = linear_backward(p.reshape(logits.shape) / len(p), x, params["head"])
    dx, grads["norm"] = layernorm_backward(dx, norm, params["norm"])
    for block_params, kept in zip(params["blocks"][::-1], saved[::-1]):
        dx, block_grads = block_backward(dx, kept, block_params)
        grads["blocks"].insert(0, block_grads)
    grads["tokens"], grads["places"] = np.zeros_like(params["tokens"]), np.zeros_like(params["places"])
    np.add.at(grads["tokens"], tokens, dx)
    grads["places"][: tokens.shape[1]] = dx.sum(axis=0)
    return loss, grads


def leaves(tree):
    """Returns the arrays in nested dicts and lists, in the order of their keys."""
    if isinstance(tree, dict):
        tree = [tree[key] for key in sorted(tree)]
    return [leaf for branch in tree for leaf in leaves(branch)] if isinstance(tree, list) else [tree]


def adamw(p, g, m, v, rate, t, b1=0.9, b2=0.95, decay=0.1):
    m[...] = b1 * m + (1 - b1) * g
    v[...] = b2 * v + (1 - b2) * g * g
    if p.ndim > 1:
        p *= 1 - rate * decay
    p -= rate * (m / (1 - b1**t)) / (np.sqrt(v / (1 - b2**t)) + 1e-6)


def train_step(params, moments, tokens, labels, rate, t, heads):
    loss, grads = loss_and_gradients(params, tokens, labels, heads)
    norm = np.sqrt(sum((g * g).sum() for g in leaves(grads)))
    clipping = np.minimum(1, 1 / (norm + 1e-6))
    for p, g, (m, v) in zip(leaves(params), leaves(grads), moments):
        adamw(p, g * clipping, m, v, rate, t)
    return loss


def initial_params(options, place):
    """`place` puts a NumPy array where the model is to run."""
    random, width = np.random.default_rng(0), options.width

    def normal(*shape):
        return place(0.02 * random.standard_normal(shape, np.float32))

    def dense(inputs, outputs):
        return {"w": normal(inputs, outputs), "b": place(np.zeros(outputs, np.float32))}

    def norm():
        return {"gain": place(np.ones(width, np.float32)), "shift": place(np.zeros(width, np.float32))}

    sizes = {"qkv": (width, 3 * width), "out": (width, width), "up": (width, 4 * width), "down": (4 * width, width)}
    blocks = [
        {"norm1": norm(), "norm2": norm(), **{name: dense(*shape) for name, shape in sizes.items()}}
        for _ in range(options.layers)
    ]
    embeddings = {"tokens": normal(options.vocabulary, width), "places": normal(options.length, width)}
    return {**embeddings, "blocks": blocks, "norm": norm(), "head": dense(width, options.vocabulary)}


def batches(options):
    """Yields tokens and their labels. Each sequence counts up, in steps of 1, 2 or 3, among the first hundred."""
    random, used = np.random.default_rng(1), min(options.vocabulary, 100)
    for _ in range(options.steps):
        starts, steps = random.integers([0, 1], [used, 4], (options.batch, 2)).T
        text = (starts[:, None] + steps[:, None] * np.arange(options.length + 1)) % used
        yield text[:, :-1].copy(), text[:, 1:].copy()


def train(step, options, place=np.asarray):
    """Yields the loss of each step, and the seconds that it took."""
    params = initial_params(options, place)
    moments = [tuple(place(np.zeros(p.shape, np.float32)) for _ in "mv") for p in leaves(params)]
    for t, (tokens, labels) in enumerate(batches(options), 1):
        rate, started = 0.003 * min(t / 5, 1.0), time.perf_counter()
        loss = float(step(params, moments, place(tokens), place(labels), rate, t, options.heads))
        yield loss, time.perf_counter() - started


def compare_training(options, place):
    # The two take turns, so that other work on the machine slows both alike.
    runs = zip(train(kc.jit(train_step, static="heads"), options, place), train(train_step, options))
    times = []
    for t, ((loss, seconds), (numpy_loss, numpy_seconds)) in enumerate(runs, 1):
        print(f"step {t:3}  loss {loss:.6f}  numpy {numpy_loss:.6f}")
        np.testing.assert_allclose(loss, numpy_loss, rtol=1e-4)
        times.append((seconds, numpy_seconds))
    print("The losses match NumPy's.")
    if times[1:]:
        ours, numpys = (statistics.median(each) * 1000 for each in zip(*times[1:]))
        print(f"After the first, a step takes {ours:.1f} ms, and {numpys:.1f} ms in NumPy: {numpys / ours:.1f} times.")


def compare_bfloat16(options):
    import torch

    device = "cuda" if options.gpu else "cpu"
    params = initial_params(options, lambda array: torch.from_numpy(array).to(device, torch.bfloat16))
    tokens, _ = next(batches(options))
    logits_of = kc.jit(lambda params, tokens: forward(params, tokens, options.heads)[0])
    logits = logits_of(params, torch.from_numpy(tokens).to(device))
    expected, _ = forward(initial_params(options, np.asarray), tokens, options.heads)
    difference = np.abs(logits.float().cpu().numpy() - expected).max() / np.abs(expected).max()
    print(f"The {logits.dtype} logits differ from NumPy's float32 ones by at most {difference:.1%} of the largest.")
    assert difference < 0.05


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def parse_options(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    defaults = {"steps": 12, "batch": 2, "length": 32, "layers": 2, "heads": 4, "width": 128, "vocabulary": 16384}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=positive, default=default)
    parser.add_argument("--tiny", action="store_true", help="take one step at the smallest sizes")
    parser.add_argument("--gpu", action="store_true", help="run on a GPU")
    parser.add_argument("--bfloat16", action="store_true", help="run the forward pass on bfloat16 torch tensors")
    options = parser.parse_args(arguments)
    if options.tiny:
        vars(options).update(TINY)
    if options.width % options.heads:
        parser.error("--width must be a multiple of --heads")
    return options


def main():
    options = parse_options()
    if options.bfloat16:
        compare_bfloat16(options)
    elif options.gpu:
        import cupy

        compare_training(options, cupy.asarray)
    else:
        compare_training(options, np.asarray)
    stats = kc.stats()
    print(f"compiles: {stats.compiles}, disk hits: {stats.disk_hits}, time saved: {stats.saved_seconds:.1f} s")


if __name__ == "__main__":
    main()
