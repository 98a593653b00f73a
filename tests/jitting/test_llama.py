"""A Llama in NumPy's usual class style needs only `like=`, and gives what plain NumPy gives."""

import math
from dataclasses import dataclass

import numpy as np
import pytest

import kernelcache as kc

pytestmark = pytest.mark.usefixtures("unoptimized")


@dataclass
class Config:
    dim: int = 16
    n_layers: int = 2
    n_heads: int = 4
    n_kv_heads: int | None = 2
    vocab_size: int = 50
    max_seq_len: int = 12
    max_batch_size: int = 3
    norm_eps: float = 1e-6
    rope_theta: float = 10000.0


def softmax(x):
    e = np.exp(x - np.max(x, axis=-1, keepdims=True))
    return e / np.sum(e, axis=-1, keepdims=True)


def rotate(x, cos, sin):
    real, imaginary = np.split(x.reshape(x.shape[:-1] + (-1, 2)), 2, axis=-1)
    real, imaginary = real.squeeze(-1), imaginary.squeeze(-1)
    cos, sin = np.expand_dims(cos, axis=(0, 2)), np.expand_dims(sin, axis=(0, 2))
    return np.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], axis=-1).reshape(x.shape)


class RMSNorm:
    def __init__(self, weight, eps):
        self.weight, self.eps = weight, eps

    def __call__(self, x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + self.eps) * self.weight


class FeedForward:
    def __init__(self, draw, dim):
        self.up, self.gate, self.down = draw(2 * dim, dim).T, draw(2 * dim, dim).T, draw(dim, 2 * dim).T
        self.activation = lambda x: x / (1 + np.exp(-x))

    def __call__(self, x):
        return (self.activation(x @ self.gate) * (x @ self.up)) @ self.down


class Attention:
    def __init__(self, draw, config):
        self.n_heads = config.n_heads
        self.n_kv_heads = config.n_heads if config.n_kv_heads is None else config.n_kv_heads
        self.head_dim = config.dim // config.n_heads
        self.q, self.o = draw(config.dim, config.dim).T, draw(config.dim, config.dim).T
        self.k, self.v = (draw(self.n_kv_heads * self.head_dim, config.dim).T for _ in "kv")
        shape = config.max_batch_size, config.max_seq_len, self.n_kv_heads, self.head_dim
        self.cache_k, self.cache_v = np.zeros(shape), np.zeros(shape)

    @property
    def n_rep(self):
        return self.n_heads // self.n_kv_heads

    def remember(self, k, v, start):
        batch, length = k.shape[:2]
        self.cache_k[:batch, start : start + length] = k
        self.cache_v[:batch, start : start + length] = v
        return self.cache_k[:batch, : start + length], self.cache_v[:batch, : start + length]

    def __call__(self, x, start, mask, cos, sin):
        batch, length, _ = x.shape
        q = rotate((x @ self.q).reshape(batch, length, self.n_heads, self.head_dim), cos, sin)
        k = rotate((x @ self.k).reshape(batch, length, self.n_kv_heads, self.head_dim), cos, sin)
        k, v = self.remember(k, (x @ self.v).reshape(k.shape), start)
        if self.n_rep > 1:
            k, v = np.repeat(k, self.n_rep, axis=2), np.repeat(v, self.n_rep, axis=2)
        scores = q.transpose(0, 2, 1, 3) @ k.transpose(0, 2, 3, 1) / math.sqrt(self.head_dim)
        if mask is not None:
            scores = scores + mask[None, None, :, :]
        out = softmax(scores) @ v.transpose(0, 2, 1, 3)
        return out.transpose(0, 2, 1, 3).reshape(batch, length, -1) @ self.o


class Block:
    def __init__(self, draw, config):
        self.attention, self.feed_forward = Attention(draw, config), FeedForward(draw, config.dim)
        self.before, self.between = (RMSNorm(1 + draw(config.dim), config.norm_eps) for _ in range(2))

    def __call__(self, x, *context):
        x = x + self.attention(self.before(x), *context)
        return x + self.feed_forward(self.between(x))


class Llama:
    def __init__(self, config):
        random = np.random.default_rng(0)

        def draw(*shape):
            return random.normal(0, 0.3, shape)

        self.config, self.position = config, 0
        self.embedding = draw(config.vocab_size, config.dim)
        self.head = self.embedding.T
        head_dim = config.dim // config.n_heads
        angles = np.outer(np.arange(config.max_seq_len), config.rope_theta ** -(np.arange(0, head_dim, 2) / head_dim))
        self.cos, self.sin = np.cos(angles), np.sin(angles)
        self.layers = [Block(draw, config) for _ in range(config.n_layers)]
        self.norm = RMSNorm(1 + draw(config.dim), config.norm_eps)

    def __call__(self, tokens, start):
        _, length = tokens.shape
        x, mask = self.embedding[tokens], None
        if length > 1:
            mask = np.triu(np.full((length, length), float("-inf"), like=x), k=1)
            mask = np.concatenate([np.zeros((length, start), like=x), mask], axis=1)
        for layer in self.layers:
            x = layer(x, start, mask, self.cos[start : start + length], self.sin[start : start + length])
        return self.norm(x)[:, [-1], :] @ self.head

    def generate(self, tokens, count):
        for _ in range(count):
            logits = self.next_logits(tokens)
            self.position += tokens.shape[1]
            tokens = logits[:, -1].argmax(-1, keepdims=True)
            yield logits

    def next_logits(self, tokens):
        return self(tokens, self.position)


class PositionInSelf(Llama):
    next_logits = kc.jit(Llama.next_logits)


class PositionAsArgument(Llama):
    __call__ = kc.jit(Llama.__call__, static="start")


@pytest.mark.parametrize("kind", [PositionInSelf, PositionAsArgument])
def test_prefill_and_decode_agree_with_numpy_and_a_new_position_compiles_nothing(kind, counted):
    prompt = np.array([[3, 14, 15, 9], [2, 7, 18, 28]])
    ours, theirs, compiles = kind(Config()), Llama(Config()), []
    for got, wanted in zip(ours.generate(prompt, 5), theirs.generate(prompt, 5), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-9, atol=1e-12)
        compiles.append(counted("compiles"))
    assert compiles[1] == compiles[-1]
    for one, other in zip(ours.layers, theirs.layers):
        assert other.attention.cache_k[:2, :8].all()
        np.testing.assert_allclose(one.attention.cache_k, other.attention.cache_k, rtol=1e-9, atol=1e-12)
        np.testing.assert_allclose(one.attention.cache_v, other.attention.cache_v, rtol=1e-9, atol=1e-12)
