"""`cpu` against `reference`, and `reference` against ONNX Runtime, on random graphs.

FERRULE_RANDOM_GRAPHS=FIRST:END picks the seeds, such as 0:20000.
"""

import collections
import os

import ml_dtypes
import numpy as np
import onnx
import pytest
from cpu_support import guarded
from graph_builder import OPSET
from random_graphs import convolutional_graph, random_graph
from support import CPU_ISAS, make_model, open_session, run_onnxruntime

import ferrule

SEEDS = range(*map(int, os.environ.get("FERRULE_RANDOM_GRAPHS", "0:120").split(":")))
TOLERANCE = 2e-4
SPECIAL_VALUES = [np.nan, np.inf, -9999, 65535, 1e7]


def difference(got, expected, poison=None, tolerance=TOLERANCE, slack=0):
    """What is wrong with an output, or None. Each element is judged alone, against 1 or its own size, plus `slack`."""
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return f"{got.dtype} {got.shape} instead of {expected.dtype} {expected.shape}"
    if got.dtype.kind != "f":
        return None if np.array_equal(got, expected) else "other values"
    if poison == np.inf:  # which of NaN and infinity comes of it depends on the order of the arithmetic
        got, expected = (np.where(np.isinf(each), np.nan, each) for each in (got, expected))
    wrong = ~np.isclose(got, expected, rtol=tolerance, atol=tolerance + slack, equal_nan=True)
    return (
        f"{wrong.sum()} of {wrong.size} differ: {got[wrong][:3]} instead of {expected[wrong][:3]}"
        if wrong.any()
        else None
    )


def assert_same(graph, model, outputs, who, slack=None):
    for info, got in zip(model.graph.output, outputs, strict=True):
        fault = difference(got, graph.values[info.name], graph.poison, slack=(slack or {}).get(info.name, 0))
        assert not fault, f"{who}: {info.name}: {fault}\n{onnx.printer.to_text(model.graph)[-4000:]}"


def check_cpu(graph, model, slack=None):
    """Under each instruction set. In the default mode the stand-in runs first, and the engine after `wait`."""
    for isa in CPU_ISAS:
        mode = graph.pick({"compile_mode": "strict"}, {"compile_mode": "frozen"}, {})
        options = {"cpu_isa": isa, "threads": graph.pick(1, 1, 2), "vnni": graph.chance(0.5)} | mode
        session = ferrule.InferenceSession(model, backends=["cpu"], **options)
        assert_same(graph, model, session.run(None, guarded(graph.feed)), options, slack)
        if not mode:
            session.wait()
            assert_same(graph, model, session.run(None, guarded(graph.feed)), f"after wait, {options}", slack)
        assert not any(segment["failures"] for segment in session.report()["segments"]), "cpu fell back"


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph(seed):
    """The expected values come from `reference`, one node at a time, so they have been through no graph pass."""
    graph = random_graph(seed)
    model = graph.model()
    assert_same(graph, model, open_session(model, backends=["reference"]).run(None, graph.feed), "reference")
    check_cpu(graph, model)
    # ONNX Runtime drops NaN in Max, Relu and pooling, and refuses or leaves unwritten some empty cases.
    if all(each.size and (each.dtype.kind != "f" or np.isfinite(each).all()) for each in graph.values.values()):
        assert_same(graph, model, run_onnxruntime(model, graph.feed), "onnxruntime")


def spoil(graph, value):
    """Puts the value in each input of data: at a few elements, or in all channels over a corner."""
    for name in graph.data:
        array = graph.feed[name]
        if array.ndim > 2 and graph.chance(0.4):
            array[:, :, *(slice(graph.dice.randint(size // 2, size - 1), None) for size in array.shape[2:])] = value
        elif array.size > 100:
            array.flat[graph.numbers.integers(array.size, size=3)] = value
    graph.values, graph.poison = graph.evaluated(), abs(value)


def slack_for_large_values(graph):
    """How far each element moves when the values before it are off by a rounding error, large ones above all."""

    def disturb(op, array):
        if array.dtype.kind != "f":
            return array
        sizes = np.where(np.isfinite(array) & (np.abs(array) > 30), np.abs(array), 0.02)
        if op == "Conv":  # Winograd's rounding follows a filter's usual weight, even where the one that counts is tiny
            sizes += sizes.mean(axis=1, keepdims=True) / 4
        return np.asarray(array + sizes * graph.numbers.uniform(-TOLERANCE, TOLERANCE, array.shape), array.dtype)

    trials = [graph.evaluated(disturb) for _ in range(4)]
    with np.errstate(invalid="ignore"):
        return {
            name: np.nan_to_num(sum(np.abs(trial[name] - graph.values[name]) for trial in trials), posinf=0)
            for name in graph.results
            if graph.values[name].dtype.kind == "f"
        }


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 3])
def test_random_convolutions_of_special_values(seed):
    graph = convolutional_graph(seed)
    value = SPECIAL_VALUES[seed % len(SPECIAL_VALUES)]
    spoil(graph, value)
    check_cpu(graph, graph.model(), slack_for_large_values(graph) if np.isfinite(value) else None)


def test_those_graphs_reach_winograd():
    kinds = collections.Counter()
    for seed in range(20):
        graph = convolutional_graph(seed)
        steps = open_session(graph.model()).trace(graph.feed)
        kinds.update(step["kind"] for step in steps if step["name"] == graph.nodes[0].name)
    assert min(kinds[f"winograd {tile}"] for tile in ("2x2", "4x4", "1x4")) > 0
    assert sum(count for kind, count in kinds.items() if kind.startswith("winograd")) >= 12


def retyped(graph, outputs, half, dtype):
    """The model and feed with every float32 rounded to `half`, and then held as `dtype`."""
    factors = {each.input[2] for each in graph.nodes if each.op_type == "Resize"}

    def convert(arrays):
        chosen = {name: array for name, array in arrays.items() if array.dtype == np.float32 and name not in factors}
        return arrays | {name: array.astype(half).astype(dtype) for name, array in chosen.items()}

    feed = convert(graph.feed)
    return make_model(graph.nodes, feed, outputs, convert(graph.weights), OPSET), feed


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("seed", SEEDS[::4])
def test_random_graph_in_16_bits(seed, half):
    """The tolerance allows for rounding to 16 bits between nodes, so this finds only gross faults."""
    graph = random_graph(seed, quantises=False)
    outputs = [each.name for each in graph.model().graph.output]
    with np.errstate(over="ignore"):
        (wide, wide_feed), (narrow, feed) = (retyped(graph, outputs, half, dtype) for dtype in (np.float32, half))
    expected = open_session(wide, backends=["reference"]).run(None, wide_feed)
    session = open_session(narrow, backends=["cpu"], cpu_isa=graph.pick(*CPU_ISAS))
    for name, got, exact in zip(outputs, session.run(None, guarded(feed)), expected, strict=True):
        with np.errstate(over="ignore"):  # a result beyond float16's range is an infinity
            nearest = exact.astype(got.dtype).astype(exact.dtype)
        fault = difference(got.astype(exact.dtype), nearest, graph.poison, 0.02)
        assert not fault, f"{name}: {fault}"
