"""RNN, GRU and LSTM on `cpu` at less than float32, against float64 and the error of float16 operands."""

import numpy as np
import pytest
from cpu_support import guarded
from rounding_support import KERNELS, each_kernel, force, to_bits
from support import CPU_ISAS, make_model, node, open_session, relative_error

CELLS = {"RNN": 1, "GRU": 3, "GRU, linear before reset": 3, "LSTM": 4}


def sigmoid(x):
    return 0.5 + np.tanh(x / 2) / 2


def walk(cell, x, w, r, bias, h, bits):
    """One direction in float64, with the operands of each product rounded to this many bits."""

    def times(rows, matrix):
        return to_bits(rows, bits) @ matrix.T

    w, r = to_bits(w.astype(np.float64), bits), to_bits(r.astype(np.float64), bits)
    (input_bias, state_bias), h, c, results = np.split(bias, 2), h.astype(np.float64), 0, []
    for gates in times(x.astype(np.float64), w) + input_bias:
        terms = times(h, r) + state_bias
        if cell == "RNN":
            h = np.tanh(gates + terms)
        elif cell == "LSTM":
            opened, output, forget, candidate = np.split(gates + terms, 4, -1)
            c = sigmoid(forget) * c + sigmoid(opened) * np.tanh(candidate)
            h = sigmoid(output) * np.tanh(c)
        else:
            (update, reset, _), new = np.split(sigmoid(gates + terms), 3, -1), slice(2 * h.shape[-1], None)
            more = times(reset * h, r[new]) + state_bias[new] if cell == "GRU" else reset * terms[:, new]
            h = (1 - update) * np.tanh(gates[:, new] + more) + update * h
        results.append(h)
    return np.array(results)


class Layer:
    """A bidirectional layer with seeded weights."""

    def __init__(self, cell, steps=12, batch=1, inputs=40, hidden=70):
        rng, width = np.random.default_rng([steps, batch, hidden]), CELLS[cell] * hidden

        def normal(*shape, scale=1):
            return rng.standard_normal(shape, np.float32) * np.float32(scale)

        self.cell = cell
        self.weights = {
            "w": normal(2, width, inputs, scale=inputs**-0.5),
            "r": normal(2, width, hidden, scale=hidden**-0.5),
            "b": normal(2, 2 * width, scale=0.3),
        }
        self.feed = {"x": normal(steps, batch, inputs), "h": normal(2, batch, hidden, scale=0.5)}

    def session(self, **options):
        op, _, linear = self.cell.partition(",")
        attributes = {"linear_before_reset": 1} if linear else {}
        hidden = self.feed["h"].shape[-1]
        made = node(op, ["x", *"wrb", "", "h"], "y", hidden_size=hidden, direction="bidirectional", **attributes)
        return open_session(make_model([made], self.feed, "y", self.weights), **options)

    def run(self, precision="f16", **options):
        return force(self.session(**options), precision).run(None, guarded(self.feed))[0]

    def expected(self, bits=53):
        def direction(d, step):
            weights = (self.weights[name][d] for name in "wrb")
            return walk(self.cell, self.feed["x"][::step], *weights, self.feed["h"][d], bits)[::step]

        with np.errstate(invalid="ignore"):
            return np.stack([direction(0, 1), direction(1, -1)], 1)

    def assert_as_good_as_float16(self, kernels=KERNELS, **options):
        exact = self.expected()
        limit = relative_error(self.expected(11), exact)
        for kernel in kernels:
            assert 2e-6 < relative_error(self.run(**kernel, **options), exact) <= limit


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(("batch", "hidden"), [(1, 7), (1, 83), (1, 128), (1, 261), (2, 48), (15, 37)])
def test_f16_is_as_accurate_as_float16_operands(cell, batch, hidden):
    Layer(cell, 9, batch, hidden=hidden).assert_as_good_as_float16(threads=2)


@pytest.mark.parametrize("cell", CELLS)
def test_errors_do_not_build_up_over_a_long_sequence(cell):
    Layer(cell, 600, hidden=40).assert_as_good_as_float16()


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(("steps", "batch", "hidden"), [(600, 1, 40), (9, 1, 83), (9, 1, 261), (9, 5, 128)])
def test_int8_stays_near_the_error_of_one_product(cell, steps, batch, hidden):
    """That is 1.2%, as kernels/scaled_int8.h says."""
    layer = Layer(cell, steps, batch, hidden=hidden)
    exact = layer.expected()
    for kernel in KERNELS:
        assert 3e-3 < relative_error(layer.run("int8", **kernel), exact) < 2.5e-2


@pytest.mark.parametrize("batch", [1, 3])
def test_outlying_and_unequal_weights(batch):
    layer = Layer("LSTM", batch=batch, hidden=140)
    layer.weights["r"][:, :, ::3] *= 0.01
    layer.weights["r"][:, ::37, 131] = 3
    layer.assert_as_good_as_float16()


def test_threads_that_share_each_step_round_alike():
    layer = Layer("LSTM", 3, hidden=520)
    assert relative_error(layer.run(threads=4), layer.run(threads=1)) < 2e-5


@each_kernel
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("name", ["x", "h"])
@pytest.mark.parametrize("strange", [np.inf, np.nan])
@pytest.mark.parametrize(("precision", "limit"), [("f16", 3e-4), ("int8", 3e-2)])
def test_a_strange_value_does_what_it_does_in_float32(kernel, batch, name, strange, precision, limit):
    layer = Layer("LSTM", 4, batch)
    layer.feed[name][1, 0, 5] = strange
    if precision == "int8":  # a weight within the noise of 0 may lose its sign, and open a gate that should close
        met = layer.weights["w" if name == "x" else "r"][:, :, 5]
        met += np.copysign(0.03, met)
    assert relative_error(layer.run(precision, **kernel), layer.session(**kernel).run(None, layer.feed)[0]) < limit


@pytest.mark.parametrize("isa", CPU_ISAS)
def test_the_option_takes_int16_where_it_is_faster(isa):
    def precision(hidden):
        layer = Layer("LSTM", inputs=hidden, hidden=hidden)
        return layer.session(cpu_isa=isa, precision="f16").trace(layer.feed)[-1].get("precision")

    assert precision(4) != "f16"
    assert (precision(128) == "f16") == (isa != "portable")
