"""ONNX's own backend tests, through `ferrule.backend`, with no fallback backend."""

from pathlib import Path

import numpy as np
import pytest
from onnx_cases import CASE_COUNTS, fed_inputs, load_suite, with_constant_inputs
from support import assert_close, run_onnxruntime

import ferrule
import ferrule.backend

BACKENDS = {"reference": ["reference"], "cpu": ["cpu", "reference"]}

# Their stored outputs are one draw from a generator that nothing seeds. test_operators.py tests the distribution.
RANDOM_CASES = ("test_bernoulli",)


def read_failures():
    lines = (Path(__file__).parent / "onnx_suite_failures.txt").read_text().splitlines()
    rows = [line.split(maxsplit=2) for line in lines if not line.startswith("#")]
    return {name: outcome for name, outcome, _reason in rows}


FAILURES = read_failures()


def assert_same(got, expected, case):
    """As onnx.backend.test compares, except that integers must be equal."""
    if expected is None:
        assert got is None
    elif isinstance(expected, list):
        assert len(got) == len(expected), f"{len(got)} values, expected {len(expected)}"
        for one, other in zip(got, expected, strict=True):
            assert_same(one, other, case)
    else:
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        if case.name.startswith(RANDOM_CASES):
            assert np.isin(got, [0, 1]).all()
        elif "float" in expected.dtype.name:
            rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
            np.testing.assert_allclose(got.astype(np.float64), expected.astype(np.float64), rtol, case.atol)
        else:
            assert got.tolist() == expected.tolist()


def assert_stored_output_is_disputed(case, model, inputs, got, stored):
    peer = run_onnxruntime(model, {port.name: value for port, value in zip(fed_inputs(model), inputs, strict=True)})
    assert_close(got, peer)
    for outputs in (got, peer):
        with pytest.raises(AssertionError):
            assert_same(outputs, stored, case)


def run_case(case, model, inputs, expected, backends):
    """Gives the backends that ran something, or None for a case that fails as listed."""
    try:
        prepared = ferrule.backend.prepare(model, backends=backends, compile_mode="strict", threads=1, cache_dir="")
        got = list(prepared.run(inputs))
    except ferrule.UnsupportedError:
        if FAILURES.get(case.name) == "refused":
            return None
        raise
    if FAILURES.get(case.name) == "differs":
        assert_stored_output_is_disputed(case, model, inputs, got, expected)
        return None
    if FAILURES.get(case.name) == "rounded" and "cpu" not in backends:
        assert_close(got, expected, 2**-10)
        if backends == ["reference"]:
            with pytest.raises(AssertionError):
                assert_same(got, expected, case)
        return None
    assert FAILURES.get(case.name) != "refused", "it is listed as refused, but it ran"
    assert_same(got, expected, case)
    assert prepared.session.stats()["stand_in_runs"] == 0
    segments = prepared.session.report()["segments"]
    assert not [segment["failures"] for segment in segments if segment["failures"]]
    return {segment["backend"] for segment in segments}


def has_plain_tensors(model):
    return all(port.type.HasField("tensor_type") for port in [*model.graph.input, *model.graph.output])


@pytest.mark.parametrize("inputs_as", ["fed", "constant"])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("suite", CASE_COUNTS)
def test_suite(suite, backend, inputs_as, capsys):
    cases = load_suite(suite)
    assert len(cases) == CASE_COUNTS[suite]
    used, failures = [], []
    for case, model, inputs, expected in cases:
        if inputs_as == "constant":
            model, inputs = with_constant_inputs(model, inputs)
        try:
            used.append(run_case(case, model, inputs, expected, BACKENDS[backend]))
        except (ferrule.Error, AssertionError) as error:
            failures.append(f"{case.name}: {type(error).__name__}: {' '.join(str(error).split())[:300]}")
    passed = [backends for backends in used if backends is not None]
    whole, part = passed.count({"cpu"}), sum("cpu" in backends and len(backends) > 1 for backends in passed)
    with capsys.disabled():
        took = f"; cpu took {whole} whole and {part} in part" if backend == "cpu" else ""
        print(f"\n{suite} on {backend}, inputs {inputs_as}: {len(passed)} of {len(cases)} pass{took} ", end="")
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    assert all(backends <= set(BACKENDS[backend]) for backends in passed)
    if suite == "node":
        plain = [backends for (_, model, *_), backends in zip(cases, used, strict=True) if has_plain_tensors(model)]
        assert sum(backends is not None for backends in plain) >= 0.98 * len(plain)
        assert backend != "cpu" or whole > 0


def test_every_listed_failure_is_a_case():
    assert set(FAILURES) <= {case.name for suite in CASE_COUNTS for case, *_ in load_suite(suite)}
