"""ONNX's own backend tests, through `ferrule.backend`, with no fallback backend."""

import functools
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support import assert_close, run_onnxruntime

import ferrule
import ferrule.backend

# For the release of onnx in requirements-dev.txt.
CASE_COUNTS = {"node": 1678, "pytorch-converted": 82, "pytorch-operator": 35, "simple": 23}
BACKENDS = {"reference": ["reference"], "cpu": ["cpu", "reference"]}

# Their stored outputs are one draw from a generator that nothing seeds. test_operators.py tests the distribution.
RANDOM_CASES = ("test_bernoulli",)


def read_failures():
    lines = (Path(__file__).parent / "onnx_suite_failures.txt").read_text().splitlines()
    rows = [line.split(maxsplit=2) for line in lines if not line.startswith("#")]
    return {name: outcome for name, outcome, _reason in rows}


FAILURES = read_failures()

READERS = {
    "tensor_type": (onnx.TensorProto, numpy_helper.to_array),
    "sequence_type": (onnx.SequenceProto, numpy_helper.to_list),
    "optional_type": (onnx.OptionalProto, numpy_helper.to_optional),
}


class Case(NamedTuple):
    name: str
    model_dir: Path
    rtol: float = 1e-3  # ONNX's own, which none of the cases changes
    atol: float = 1e-7


def list_cases(suite):
    """gpu-check brings the cases with it, since its machine may have another release of onnx."""
    data = Path(os.environ.get("FERRULE_ONNX_CASES") or Path(onnx.__file__).parent / "backend" / "test" / "data")
    return [Case(path.parent.name, path.parent) for path in data.glob(f"{suite}/*/model.onnx")]


def read_values(folder, prefix, ports):
    values = []
    for index in range(len(list(folder.glob(f"{prefix}_*.pb")))):
        message, convert = READERS[ports[index].type.WhichOneof("value")]
        values.append(convert(message.FromString((folder / f"{prefix}_{index}.pb").read_bytes())))
    return values


def fed_inputs(model):
    weights = {weight.name for weight in model.graph.initializer}
    return [port for port in model.graph.input if port.name not in weights]


@functools.cache
def load_suite(suite):
    """Gives (case, model, inputs, outputs) for each case."""
    loaded = []
    for case in sorted(list_cases(suite), key=lambda case: case.name):
        model = onnx.load(Path(case.model_dir) / "model.onnx")
        (folder,) = Path(case.model_dir).glob("test_data_set_*")
        inputs = read_values(folder, "input", fed_inputs(model))
        loaded.append((case, model, inputs, read_values(folder, "output", model.graph.output)))
    return loaded


def with_constant_inputs(model, inputs):
    """Makes each tensor input but the first a weight."""
    changed = onnx.ModelProto()
    changed.CopyFrom(model)
    del changed.graph.input[:]
    fed = []
    for index, (port, value) in enumerate(zip(fed_inputs(model), inputs, strict=True)):
        if index > 0 and port.type.HasField("tensor_type"):
            changed.graph.initializer.append(numpy_helper.from_array(value, port.name))
        else:
            changed.graph.input.append(port)
            fed.append(value)
    return changed, fed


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
    assert case.name not in FAILURES, "it is listed as refused, but it ran"
    assert_same(got, expected, case)
    assert prepared.session.stats()["stand_in_runs"] == 0
    segments = prepared.session.report()["segments"]
    assert not [segment["failures"] for segment in segments if segment["failures"]]
    return {segment["backend"] for segment in segments}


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
        assert len(passed) >= 0.97 * len(cases)
        assert backend != "cpu" or whole > 0


def test_every_listed_failure_is_a_case():
    assert set(FAILURES) <= {case.name for suite in CASE_COUNTS for case in list_cases(suite)}
