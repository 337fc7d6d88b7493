"""The large products that `opencl` gives to CLBlast, which takes PoCL some seconds to compile."""

import numpy as np
import pytest
from cpu_support import ints
from gpu_support import GPU, check
from support import node, random

pytestmark = pytest.mark.skipif(GPU != "opencl", reason="only opencl uses CLBlast")

# CLBlast copies a large matrix first, unless its sides are whole tiles and it lies the way that the kernel wants.
WHOLE_TILES = 1024


def kinds(session, feed):
    return [step["kind"] for step in session.trace(feed)]


@pytest.mark.parametrize("flip_a", [0, 1])
@pytest.mark.parametrize("flip_b", [0, 1])
def test_large_matrices_of_whole_tiles(flip_a, flip_b):
    feed = {"a": random(WHOLE_TILES, WHOLE_TILES), "b": random(WHOLE_TILES, WHOLE_TILES, seed=1)}
    session = check(
        [node("Gemm", "a b", "y", transA=flip_a, transB=flip_b, alpha=0.5)],
        feed,
        expected=lambda a, b: [0.5 * (a.T if flip_a else a).astype(np.float64) @ (b.T if flip_b else b)],
    )
    assert kinds(session, feed) == ["library product"]


def test_one_large_matrix_serves_a_batch():
    feed = {"a": random(1, WHOLE_TILES, WHOLE_TILES), "b": random(2, WHOLE_TILES, WHOLE_TILES)}
    nodes = [node("Transpose", "a", "left", perm=[0, 2, 1]), node("MatMul", "left b", "y")]
    session = check(nodes, feed, expected=lambda a, b: [a.swapaxes(1, 2).astype(np.float64) @ b])
    assert kinds(session, feed) == ["library product"]


@pytest.mark.parametrize("clblast", ["", "off"])
def test_parts_of_wider_matrices(clblast):
    """The right operand is transposed. A batch of small products is left to one generated kernel."""
    nodes = [
        node("Slice", "a start end axis", "left"),
        node("Transpose", "b", "right", perm=[0, 2, 1]),
        node("MatMul", "left right", "y"),
    ]
    sizes = [(3, 3, 997), (1, 3, 997), (3, 1, 37), (3, 3, 37)]
    feeds = [{"a": random(a, rows, 140), "b": random(b, 133, 130)} for a, b, rows in sizes]
    weights = {"start": ints(3), "end": ints(133), "axis": ints(2)}
    session = check(nodes, feeds, weights, **{"opencl.clblast": clblast})
    large = "product" if clblast else "library product"
    assert [kinds(session, feed) for feed in feeds] == [[large]] * 3 + [["product"]]


def test_nans_of_an_earlier_run_do_not_reach_the_result():
    a, b = random(40, 130), random(130, 133)
    feeds = [{"a": a * np.nan, "b": b}, {"a": a, "b": b}]
    session = check([node("MatMul", "a b", "y")], feeds, expected=lambda a, b: [a.astype(np.float64) @ b])
    assert kinds(session, feeds[1]) == ["library product"]
