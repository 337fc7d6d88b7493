"""When a GPU backend compiles kernels, and what it does with what it cannot run."""

import logging

import numpy as np
import pytest
from cache_models import Dense
from cpu_support import ints
from gpu_support import GPU, any_shapes, open_on_gpu
from support import assert_close, node, random

import ferrule

DENSE = Dense(48)
WITH_STAND_IN = {"backends": [GPU, "cpu"], "require_full": False}


@pytest.fixture
def kernels_compiled(caplog):
    caplog.set_level(logging.DEBUG, "ferrule")
    return lambda: sum("compiled a kernel" in record.message for record in caplog.records)


def counts(session, *names):
    return tuple(session.stats()[name] for name in names)


def test_a_new_length_needs_no_compile_and_no_stand_in(kernels_compiled):
    session = open_on_gpu(DENSE.model(), compile_mode="background", **WITH_STAND_IN)
    DENSE.check(session, 3)
    session.wait()
    compiled = kernels_compiled()
    DENSE.check(session, *range(4, 32))
    assert counts(session, "compiles", "stand_in_runs") == (1, 1)
    assert kernels_compiled() == compiled


def test_lengths_that_are_each_seen_once_still_get_the_kernel_that_they_lack():
    nodes = [node("MatMul", "x w", "y")]
    session = open_on_gpu(
        any_shapes(nodes, {"x": random(1), "w": random(1)}), compile_mode="background", **WITH_STAND_IN
    )
    for rows, depth in [(9, 9), *((1, depth) for depth in range(10, 20))]:  # a prompt, and then one token at a time
        x, w = random(rows, depth), random(depth, 8)
        assert_close(session.run(None, {"x": x, "w": w}), [x @ w])
        session.wait()
    assert counts(session, "compiles", "stand_in_runs") == (2, 2)


def test_kernels_come_from_the_disk_tier(tmp_path, kernels_compiled):
    for first in (True, False):
        before = kernels_compiled()
        session = open_on_gpu(DENSE.model(), cache_dir=tmp_path)
        DENSE.check(session, 1)
        session.wait()
        assert counts(session, "compiles", "disk_hits") == (first, not first)
        assert (kernels_compiled() > before) == first


def test_a_bundle_serves_its_whole_range_with_no_compile(tmp_path, kernels_compiled):
    session = open_on_gpu(DENSE.model())
    session.build([DENSE.feed(rows) for rows in (4, 9, 9, 20)], "range")
    session.save(tmp_path / "dense.ferrule")
    before = kernels_compiled()
    frozen = open_on_gpu(tmp_path / "dense.ferrule", compile_mode="frozen")
    DENSE.check(frozen, 5, 19, 9, 30)
    with pytest.raises(ferrule.UnsupportedError, match="frozen"):
        DENSE.check(frozen, 1)  # one row has a kernel of its own
    assert kernels_compiled() == before


def test_large_and_small_batches_in_turn_and_after_a_trim():
    session = open_on_gpu(DENSE.model())
    DENSE.check(session, 5, 9000, *[5] * 140, 9000)
    session.trim()
    DENSE.check(session, 5)


def test_a_value_too_large_to_index_is_a_reported_fallback():
    nodes = [node("Expand", "x shape", "wide"), node("Slice", "wide start end", "y")]
    feed = {"x": random(1)}
    model = any_shapes(nodes, feed, {"shape": ints(2**31), "start": ints(0), "end": ints(3)})
    with pytest.raises(ferrule.UnsupportedError, match="limit on a GPU"):
        open_on_gpu(model).run(None, feed)
    session = open_on_gpu(model, min_segment_size=1, **WITH_STAND_IN)
    assert_close(session.run(None, feed), [feed["x"].repeat(3)])
    (segment,) = session.report()["segments"]
    assert segment["backend"] == "cpu"
    assert "limit on a GPU" in segment["failures"][0]["reason"]


@pytest.mark.parametrize(
    ("refused", "x", "reason"),
    [
        (node("Neg", "x", "y"), random(2, dtype=np.float64), "float64"),
        (node("Cast", "x", "y", to=11), random(2), "computes only with"),
        (node("MaxPool", "x", "z y", kernel_shape=[2]), random(1, 1, 4), "indices"),
        (node("NonZero", "x", "y"), random(2), "no converter"),
    ],
)
def test_a_refusal_has_its_reason(refused, x, reason):
    (refusal,) = open_on_gpu(any_shapes([refused], {"x": x}), require_full=False).report()["refusals"]
    assert reason in refusal["reason"]
