"""Every one of ONNX's backend tests that the GPU backend takes any part of, and random graphs."""

import os

import pytest
from gpu_support import GPU, open_on_gpu
from onnx_cases import CASE_COUNTS, load_suite, with_constant_inputs
from random_graphs import random_graph
from support import require_backend
from test_onnx_suite import run_case
from test_random_graphs import assert_same

import ferrule

# How many the backend takes in each part of the cases. The third part is mostly casts to types that it lacks.
TAKEN = [177, 146, 59, 111, 203, 134, 136, 105, 177, 167, 135, 160]
PARTS = len(TAKEN)
SEEDS = range(*map(int, os.environ.get("FERRULE_RANDOM_GRAPHS", "0:12").split(":")))
# These are converted in another way, or only, when their later inputs are constant.
WITH_CONSTANTS = ("test_cumsum", "test_gather_", "test_gemm", "test_matmul_", "test_pow_bcast")


@pytest.fixture(autouse=True)
def quick_compiles(monkeypatch):
    """The tensors are tiny and the kernels many, and PoCL's optimiser would take most of the time."""
    monkeypatch.setenv("POCL_EXTRA_BUILD_FLAGS", "-cl-opt-disable")
    monkeypatch.setenv("FERRULE_MIN_SEGMENT_SIZE", "1")


@pytest.mark.parametrize("part", range(PARTS))
def test_cases(part):
    require_backend(GPU)
    cases = [each for suite in CASE_COUNTS for each in load_suite(suite)]
    taken, failures = 0, []
    for case, model, inputs, expected in cases[part * len(cases) // PARTS : (part + 1) * len(cases) // PARTS]:
        forms = [(model, inputs)]
        if case.name.startswith(WITH_CONSTANTS):
            forms.append(with_constant_inputs(model, inputs))
        try:
            for form in forms:
                taken += GPU in (run_case(case, *form, expected, [GPU, "reference"]) or ())
        except (ferrule.Error, AssertionError) as error:
            failures.append(f"{case.name}: {type(error).__name__}: {' '.join(str(error).split())[:300]}")
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    assert taken >= TAKEN[part]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph(seed):
    graph = random_graph(seed, quantises=False)
    model = graph.model()
    session = open_on_gpu(model, require_full=False)
    assert_same(graph, model, session.run(None, graph.feed), GPU)
    assert not [segment["failures"] for segment in session.report()["segments"] if segment["failures"]]
