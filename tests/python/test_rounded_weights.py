"""The rewrite `quantise_weights`, which serves the choices w8 and w4, against NumPy's float64."""

import numpy as np
import pytest
from choices_support import calibration, lowered
from support import CPU_ISAS, assert_close, make_model, node, open_session, random, relative_error

# Rounding normal weights to the nearest of 2^bits steps across each block's largest gives 0.006 and 0.086.
ERRORS = {"w8": (0.003, 0.007), "w4": (0.05, 0.084)}


def chosen(nodes, feed, weights, precision, statistics=(), outputs="y", **options):
    session = open_session(make_model(nodes, feed, outputs, weights), require_full=True, **options)
    session.set_choices({"layers": {"layer": precision}, "calibration": list(statistics)})
    return session


@pytest.mark.parametrize("precision", ERRORS)
@pytest.mark.parametrize(("shape", "columns"), [((1, 512), 800), ((2, 40, 200), 75), ((40, 17), 130)])
def test_matmul(precision, shape, columns):
    weights = random(shape[-1], columns) * np.geomspace(1e-12, 1e12, columns, dtype=np.float32)
    feed, answers = {"x": random(*shape, seed=1)}, []
    for isa in CPU_ISAS:
        session = chosen([node("MatMul", "x w", "y", name="layer")], feed, {"w": weights}, precision, cpu_isa=isa)
        answers.append(session.run(None, feed)[0] / np.geomspace(1e-12, 1e12, columns))
        assert lowered(session, feed) == {"layer": precision}
        assert_close(answers[-1], answers[0])
    least, most = ERRORS[precision]
    exact = feed["x"].astype(np.float64) @ weights / np.geomspace(1e-12, 1e12, columns)
    assert least < relative_error(answers[0], exact) < most * 1.05


@pytest.mark.parametrize("precision", ERRORS)
@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize("bias_shape", [(70,), (9, 1)])
def test_gemm(precision, transposed, bias_shape):
    weights, bias, feed = random(96, 70), random(*bias_shape), {"x": random(9, 96, seed=1)}
    nodes = [node("Gemm", "x w c", "y", name="layer", transB=transposed, alpha=0.5, beta=-2.0)]
    session = chosen(nodes, feed, {"w": weights.T if transposed else weights, "c": bias}, precision)
    assert lowered(session, feed) == {"layer": precision}
    assert_close(session.run(None, feed)[0], 0.5 * feed["x"].astype(float) @ weights - 2 * bias, ERRORS[precision][1])


def test_an_addend_is_ignored_if_beta_is_0():
    weights, feed = random(96, 70), {"x": random(9, 96, seed=1), "c": np.full(70, np.nan, np.float32)}
    session = chosen([node("Gemm", "x w c", "y", name="layer", beta=0.0)], feed, {"w": weights}, "w8")
    assert_close(session.run(None, feed)[0], feed["x"].astype(float) @ weights, ERRORS["w8"][1])


def test_a_tied_table_is_still_looked_up_exactly():
    table, feed = random(300, 64), {"ids": np.array([5, 299, 0])}
    nodes = [node("Gather", "table ids", "rows"), node("Transpose", "table", "w")]
    nodes.append(node("MatMul", "rows w", "y", name="layer"))
    session = chosen(nodes, feed, {"table": table}, "w4", outputs="rows y")
    rows, logits = session.run(None, feed)
    np.testing.assert_array_equal(rows, table[feed["ids"]])
    assert 0.02 < relative_error(logits, rows.astype(np.float64) @ table.T) < ERRORS["w4"][1]


def test_a_calibration_favours_the_rows_that_meet_large_inputs():
    feed, weights = {"x": random(64, 256) * np.where(np.arange(256) % 32, 1, 30).astype(np.float32)}, random(256, 128)
    nodes, exact = [node("MatMul", "x w", "y", name="layer")], feed["x"].astype(np.float64) @ weights
    sessions = [chosen(nodes, feed, {"w": weights}, "w4", given) for given in ([], [calibration("x", feed["x"])])]
    plain, informed = (relative_error(session.run(None, feed)[0], exact) for session in sessions)
    assert informed < 0.6 * plain


@pytest.mark.parametrize("precision", ERRORS)
def test_zeros_and_values_that_are_not_finite(precision):
    weights, feed = random(128, 40), {"x": random(4, 128, seed=1)}
    weights[:, 1], weights[:64, 2], weights[70, 3], feed["x"][2, 9] = 0, 0, np.nan, np.nan
    (got,) = chosen([node("MatMul", "x w", "y", name="layer")], feed, {"w": weights}, precision).run(None, feed)
    assert_close(got, feed["x"].astype(np.float64) @ weights, 1.3 * ERRORS[precision][1])
    assert not got[0, 1]


def test_weights_that_are_an_input_stay_exact():
    feed = {"x": random(4, 64), "w": random(64, 64, seed=1)}
    session = chosen([node("MatMul", "x w", "y", name="layer")], feed, {}, "w4")
    assert_close(session.run(None, feed)[0], feed["x"].astype(np.float64) @ feed["w"], 1e-3)
