"""Reading and writing at arrays of indices, and under masks."""

import numpy as np
import pytest

import kernelcache as kc
from kernelcache.jitting.codegen import c_call
from tests.backend import Backend, random

CPU = Backend(np.copy, np.asarray)
TABLE, CUBE = random(11, 8), random(4, 5, 6)
# With negative and repeated indices, and two that name one element.
IDS = np.array([[3, -1, 10, 0, 3], [-11, 7, 7, 2, 5]])


def test_a_gather_fuses_with_what_follows_it(backend):
    def embed(table, ids, places):
        h = table[ids] + places[: ids.shape[1]]
        return h - h.max(-1, keepdims=True)

    backend.check(embed, TABLE, IDS, random(9, 8), exact=True, launches=1)
    backend.check(lambda p, y: p[np.arange(len(y), like=p), y].min(), TABLE, IDS.ravel() % 8, exact=True, launches=1)


@pytest.mark.usefixtures("unoptimized")
def test_subscripts_follow_numpys_rules():
    def read(x, i, j, n):
        together = x[i], x[:, i], x[..., j], x[i, i], x[:, i[:, None], j], x[1:, 0, j], x[None, i, ::-2]
        apart = x[i, :, i], x[0, :, j], x[:, i, None, i], x[:, i, ..., i], x.T[j]
        lists = x[[0, -1]], x[:, [[1], [2]]], x[[]], x[range(3), i], x[[True, False, True, False]], x[[n, 0]]
        single = x[n], x[:, n, i], x[n, n, -n], x[i[0]], x[i[0, ...]], x[x[:, 0, 0].argmax()]
        return together, apart, lists, single, x[:, kc.constant(CUBE[0] > 0)], x[i[:0]], x[:0][i[:0]]

    CPU.check(read, CUBE, np.array([3, -4, 3], "int8"), np.array([5, 0], "uint64"), 2, exact=True)


def test_a_frozen_tuple_has_an_index_for_each_axis():
    def upper(x):
        x[kc.constant(np.triu_indices(3))] += 1
        return x[kc.constant(np.tril_indices(3))], x[kc.constant((1, 2))]

    CPU.check(upper, TABLE, exact=True)


def test_the_last_of_repeated_indices_is_written(backend):
    def write(table, other, ids, values):
        table[ids] = values
        other[:, ids[0] % 8] += values[0, :, 0]
        other[ids, ids % 8] -= 1

    backend.check(write, TABLE, TABLE, IDS, random(2, 5, 8), exact=True)


def test_the_last_write_wins_across_blocks(backend):
    ids = np.random.default_rng(0).integers(-50, 50, 5000)
    backend.check(lambda x, ids, values: x.__setitem__(ids, values), random(50), ids, random(5000), exact=True)


def test_writes_that_cannot_collide_take_no_extra_launch():
    def subtract(p, rows, y):
        p[rows, y] -= 1

    def place(p, y, values):
        p[np.arange(len(p), like=p), y] = values

    y = IDS.ravel() % 8
    CPU.check(subtract, TABLE, IDS.ravel(), y, exact=True, launches=2)
    CPU.check(place, TABLE[:10], y, random(10), exact=True, launches=1)


def test_a_range_that_was_changed_is_no_longer_trusted():
    def write(x, values, shift):
        steps = np.arange(len(values), like=x)
        steps[1:] -= shift
        x[steps] = values

    CPU.check(write, random(6), random(4), 1, exact=True)
    with pytest.raises(IndexError, match="index 6"):
        kc.jit(write)(random(6), random(4), -3)


@pytest.mark.parametrize("dtype", ["bool", "int64", "bfloat16", "float32"])
def test_ufunc_at_takes_every_repeat(backend, dtype):
    def accumulate(sums, highest, ids, values):
        np.add.at(sums, ids, values)
        np.maximum.at(highest, (ids, 1), values[..., 0])

    table, values = (random(*shape, dtype="int8").astype(dtype) for shape in [(11, 3), (2, 5, 3)])
    backend.check(accumulate, table, table, IDS, values, exact=True)


def test_ufunc_at_on_the_cpu_gives_numpys_bits_on_any_number_of_threads(monkeypatch):
    def accumulate(x, y, counts, ids, values):
        np.add.at(x, ids, values)
        np.subtract.at(y, (slice(None), ids), 0.1)
        np.multiply.at(y, 0, 3)
        np.add.at(counts, ids, 1)
        return x + np.arange(x.shape[1], like=x), values[np.arange(len(ids), like=x)[::-1]]

    monkeypatch.setattr(c_call, "WORK_PER_THREAD", 100)
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    ids = np.random.default_rng(0).integers(-5, 5, 300)
    arrays = random(5, 200), random(200, 5), np.zeros(5, "int16"), ids, random(300, 200)
    CPU.check(accumulate, *arrays, exact=True)


def test_a_write_sees_its_indices_and_values_as_they_were(backend):
    def permute(order):
        order[order] = order[::-1]
        order[...] = order[order]

    backend.check(permute, np.random.default_rng(0).permutation(40), exact=True)


def test_a_write_under_a_mask_is_one_kernel(backend):
    def clear(x):
        x[x < 0] = 0

    def rows(x, n):
        x[x[:, 0, 0] > 0] = n
        x[x[:0] > 0] = 1
        x[:, x[0, :, 0] < 0] = x[1, 1]
        x[1, ..., x[2, 2] > 0] = -np.inf

    backend.check(clear, TABLE, exact=True, launches=1)
    backend.check(rows, CUBE, 2.5, exact=True)


def test_a_traced_position_reads_and_writes_a_cache(counted, folder):
    def append(cache, row, position):
        cache[position] = row
        cache[position, 1:] *= 2
        return cache[position - 1] + 0

    jitted, ours, theirs = kc.jit(append), TABLE.copy(), TABLE.copy()
    for position in (0, 5, -1):
        np.testing.assert_array_equal(jitted(ours, TABLE[1], position), append(theirs, TABLE[1], position))
    np.testing.assert_array_equal(ours, theirs)
    assert len(jitted._traces) == 1
    with pytest.raises(IndexError, match="index 11 is out of bounds"):
        jitted(ours, TABLE[1], 11)


def test_a_copy_that_stands_for_a_view_cannot_go_stale():
    def stale(x, n):
        row = x[n]
        x *= 2
        return row + 1

    with pytest.raises(kc.TraceError, match=r"(?s)a view in NumPy.*\.copy\(\).*row = x\[n\]"):
        kc.jit(stale)(TABLE.copy(), 1)


@pytest.mark.parametrize("bad", [11, -12, 2**40])
def test_an_index_out_of_range_raises_on_the_cpu_before_anything_is_written(bad):
    def step(count, table, ids):
        count += 1
        table[ids] = 0
        return count[::-1] + 1

    jitted, count, table, ids = kc.jit(step), np.zeros(2), TABLE.copy(), IDS.copy()
    for _ in range(3):
        jitted(count.copy(), table.copy(), ids)
    ids[1, 2] = bad
    with pytest.raises(IndexError, match=rf"index {bad} is out of bounds for axis 0 with size 11, at test_indexing.py"):
        jitted(count, table, ids)
    assert not count.any()
    assert (table == TABLE).all()


@pytest.mark.parametrize(
    "function",
    [lambda x, i: x[:, i + 1], lambda x, i: x[[11]], lambda x, i: x[np.arange(12, like=x)], lambda x, i: x[:0][i]]
    + [lambda x, i: x[i * 1.0], lambda x, i: x[i, i.T], lambda x, i: x[[True]], lambda x, i: (x[i + 1], None)[1]],
)
def test_other_bad_indices_raise_index_error_as_in_numpy(function):
    for each in (function, kc.jit(function)):
        with pytest.raises(IndexError):
            each(TABLE, IDS)


def test_new_sizes_and_index_values_compile_nothing(folder, counted):
    def everything(table, ids):
        table[ids] = np.tril(table[ids], len(ids)).cumsum(1)
        return np.concatenate([table[[0, len(ids)]], np.pad(table, ((len(ids), 2), (0, 0)))]).argmax(0)

    jitted = kc.jit(everything)
    jitted(random(4, 3), np.array([0, 1]))
    compiles = counted("compiles")
    for rows, width, count in [(9, 9, 5), (40, 7, 7), (8, 64, 4)]:
        table, ids = random(rows, width), random(count, dtype="int64") % rows
        np.testing.assert_array_equal(jitted(table.copy(), ids), everything(table.copy(), ids))
    assert counted("compiles") == compiles
