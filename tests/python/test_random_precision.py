"""Random graphs with their layers in lower precisions, against `reference` in float32.

Each layer's own error is tested elsewhere. These look for faults where precisions meet fusions, layouts and each other.
FERRULE_RANDOM_GRAPHS=FIRST:END picks the seeds.
"""

import os

import numpy as np
import pytest
from cpu_support import guarded
from random_graphs import convolutional_graph, random_graph
from support import CPU_ISAS, open_session
from test_random_graphs import assert_same, spoil

SEEDS = range(*map(int, os.environ.get("FERRULE_RANDOM_GRAPHS", "0:16").split(":")))
LAYERS = {"MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "LSTM", "GRU", "RNN", "Attention"}
# The most that a layer's result may be off, over the size of its usual element.
NOISE = {"f16": 2e-3, "bf16": 2e-2, "int8": 1e-1, "w8": 4e-2, "w4": 6e-1}


def slack_for(graph, noise):
    """How far each output moves when every layer's result has that much noise."""

    def disturb(op, array):
        if op not in LAYERS or array.dtype.kind != "f" or not np.isfinite(array).any():
            return array
        size = np.sqrt(np.mean(np.square(array[np.isfinite(array)], dtype=np.float64)))
        return np.asarray(
            array
            + (size + np.abs(np.nan_to_num(array, posinf=0, neginf=0)))
            * graph.numbers.uniform(-noise, noise, array.shape),
            array.dtype,
        )

    trials, slack = [graph.evaluated(disturb) for _ in range(6)], {}
    for name in (name for name in graph.results if graph.values[name].dtype.kind == "f"):
        with np.errstate(invalid="ignore"):
            moves = np.nan_to_num([np.abs(trial[name] - graph.values[name]) for trial in trials], posinf=0)
        slack[name] = moves.max(initial=0)
    return slack


def check(graph, precision, calibrates=False):
    model = graph.model()
    options = {"cpu_isa": graph.pick(*CPU_ISAS), "threads": graph.pick(1, 2), "vnni": graph.chance(0.5)}
    options |= {"compile_mode": graph.pick("strict", "frozen"), "precision": "int8" if calibrates else "f32"}
    session = open_session(model, backends=["cpu"], **options)
    if calibrates:
        session.build([graph.feed])
    choices = session.choices()
    for name in choices["layers"]:
        choices["layers"][name] = {
            "precision": graph.pick(precision, precision, precision, "f16", "f32"),
            "forced": True,
        }
    session.set_choices(choices)
    outputs = session.run(None, guarded(graph.feed))
    assert_same(graph, model, outputs, f"{options}, {choices['layers']}", slack_for(graph, NOISE[precision]))
    assert not any(segment["failures"] for segment in session.report()["segments"]), "cpu fell back"


@pytest.mark.parametrize("precision", NOISE)
@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph(seed, precision):
    check(random_graph(seed, quantises=False), precision)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph_with_a_calibration(seed):
    check(convolutional_graph(seed) if seed % 2 else random_graph(seed, quantises=False), "int8", calibrates=True)


@pytest.mark.parametrize("precision", ["f16", "int8"])
@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 4])
def test_a_value_that_is_not_finite_spoils_only_what_depends_on_it(seed, precision):
    graph = convolutional_graph(seed)
    spoil(graph, graph.pick(np.nan, np.inf))
    check(graph, precision)
