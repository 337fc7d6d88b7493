"""The rewrite `quantise_convolutions`, against ONNX Runtime's float32 and NumPy's float64."""

import re

import numpy as np
import onnx
import pytest
from choices_support import forced, lowered
from conv_nets import NETS, Net, calibrate, resnet
from ml_dtypes import bfloat16
from support import CPU_ISAS, assert_close, make_model, open_session, relative_error, run_cli, run_onnxruntime


def quantised(net, layers=None, statistics=None, outputs=(), **options):
    session = open_session(net.model(*outputs), require_full=True, **options)
    layers = dict.fromkeys(net.convs if layers is None else layers, forced("int8"))
    session.set_choices({"layers": layers, "calibration": statistics or calibrate(net)})
    return session


def error(session, net, feed):
    return relative_error(session.run(None, feed)[0], run_onnxruntime(net.model(), feed)[0])


def rewritten(session, tmp_path):
    """The type of each node's first result after the rewrite, and its operator."""
    session.save(tmp_path / "net.ferrule")
    text = run_cli("explain", tmp_path / "net.ferrule", "--dump", "quantise_convolutions").stdout
    return re.findall(r"^  %\d+: (\w+)\[.* = (\w+)\(", text, re.MULTILINE)


# ---- Answers ----


@pytest.mark.parametrize("name", NETS)
def test_nets_are_near_float32_and_alike_on_every_processor(name):
    net = NETS[name]()
    statistics, feed = calibrate(net), net.feed(batch=3, size=12)
    sessions = [quantised(net, None, statistics, cpu_isa=isa, vnni=False) for isa in CPU_ISAS]
    sessions.append(quantised(net, None, statistics, threads=2))
    for session in sessions:
        assert 1e-3 < error(session, net, feed) < 0.05
        assert not [step for step in session.trace(feed) if step["kind"].startswith("plain")]
        # A last bit in an epilogue can move a byte by one step, so answers are close and not equal.
        assert_close(session.run(None, feed), sessions[0].run(None, feed), 0.015)


@pytest.mark.parametrize("name", ["resnet", "mobilenet", "densenet", "unet", "yolo"])
def test_any_mix_of_layers(name):
    net = NETS[name]()
    statistics, feed, dice = calibrate(net), net.feed(), np.random.default_rng(0)
    for _ in range(6):
        layers = [conv for conv in net.convs if dice.random() < 0.6]
        session = quantised(net, layers, statistics)
        assert error(session, net, feed) < 0.05
        assert lowered(session, feed).keys() <= set(layers)


def test_an_inner_value_that_is_an_output_is_not_rounded_itself():
    net = Net(channels=16)
    inner = net.relu(net.conv("x", 32, 3))
    outputs, feed = [net.conv(inner, 16), inner], net.feed(batch=8)
    got = quantised(net, outputs=outputs).run(None, feed)
    assert_close(got, run_onnxruntime(net.model(*outputs), feed), 0.04)
    assert np.unique(got[1][:, 0]).size > 256


def test_a_layer_in_float32_reads_what_no_other_layer_has_rounded():
    net = Net(channels=16)
    x = net.relu(net.conv("x", 32, 3))
    outputs, feed = [net.conv(net.pool("MaxPool", x), 16), net.conv(x, 16)], net.feed()
    got = quantised(net, outputs[1:], outputs=outputs).run(None, feed)
    assert_close(got[0], run_onnxruntime(net.model(*outputs), feed)[0])


def test_a_channels_last_export_with_its_own_padding():
    net = Net(channels=8)
    x = "x"
    for _ in range(2):
        x = net.add("Pad", net.add("Transpose", x, perm=[0, 2, 3, 1]), net.constant([0, 0, 0, 0, 0, 1, 1, 0], np.int64))
        x = net.conv(net.add("Transpose", x, perm=[0, 3, 1, 2]), 16, 3, 2, pads=[0] * 4)
        x = net.add("Transpose", net.relu(net.add("Transpose", x, perm=[0, 2, 3, 1])), perm=[0, 3, 1, 2])
    session = open_session(net.model(), precision="int8")
    session.build([net.feed(seed) for seed in range(1, 5)])
    assert 1e-3 < error(session, net, net.feed()) < 0.04
    assert lowered(session, net.feed()) == dict.fromkeys(net.convs, "int8")


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_a_16_bit_model_is_calibrated_too(dtype, tmp_path):
    net = resnet()
    weights = {name: each.astype(dtype) for name, each in net.weights.items()}
    model = make_model(net.nodes, {"x": (dtype, ["batch", 3, 16, 16])}, net.nodes[-1].output, weights, 22)
    feed, *samples = ({"x": net.feed(seed, batch=4)["x"].astype(dtype)} for seed in range(4))
    session = open_session(model, precision="int8")
    session.build(samples)
    nodes = rewritten(session, tmp_path)
    assert [op for _, op in nodes].count("ConvInteger") == len(net.convs)
    assert {kind for kind, op in nodes if op in ("MaxPool", "Concat")} == {"uint8"}
    expected = run_onnxruntime(net.model(), {"x": feed["x"].astype(np.float32)})[0]
    assert relative_error(session.run(None, feed)[0].astype(np.float32), expected) < 0.04


def test_shared_filters_uneven_padding_and_dead_channels():
    """The images have a mean, so that padding is not the byte 0."""
    net = Net(channels=32)
    first = net.conv("x", 32, 3, like="x", pads=[0, 2, 1, 0])
    _, filters, bias = net.nodes[0].input
    net.weights[filters][:3], net.weights[bias][:3] = 0, [0, -3, 2]
    second = net.add("Conv", net.add("Add", first, net.constant(1)), filters, auto_pad="SAME_LOWER", strides=[2, 2])
    net.convs.append(second)
    net.conv(second, 32, 3, group=32, pads=[3, 0, 0, 1])
    session = quantised(net)
    assert lowered(session, net.feed()) == dict.fromkeys(net.convs, "int8")
    assert error(session, net, net.feed(size=13)) < 0.04


# ---- What lies between the layers ----


def test_no_float_image_lies_between_the_layers(tmp_path):
    net = resnet()
    session = quantised(net)
    nodes = rewritten(session, tmp_path)
    assert {dtype for dtype, op in nodes if op in ("MaxPool", "Concat")} == {"uint8"}
    assert [op for _, op in nodes].count("ConvInteger") == len(net.convs)
    # Each convolution's step writes bytes, but for the last. Floats are only met at the two ends.
    steps = session.trace(net.feed())
    convs = [index for index, step in enumerate(steps) if step.get("precision") == "int8"]
    between = {step["kind"] for step in steps[convs[0] : convs[-1]] if step.get("precision") != "int8"}
    assert not between & {"elementwise", "reduce"}, between


@pytest.mark.parametrize(("name", "pickers"), [("yolo", 6), ("unet", 3), ("densenet", 4)])
def test_channels_are_cut_joined_and_resized_in_bytes(name, pickers, tmp_path):
    nodes = rewritten(quantised(NETS[name]()), tmp_path)
    moved = [dtype for dtype, op in nodes if op in ("MaxPool", "Concat", "Split", "Slice", "Resize")]
    assert moved == ["uint8"] * pickers


def test_a_residual_sum_is_rounded_once(tmp_path):
    net = Net(channels=16)
    x = net.relu(net.conv("x", 32))
    net.conv(net.relu(net.add("Add", net.conv(x, 32, 3, like=x), x)), 16)
    ops = [op for _, op in rewritten(quantised(net), tmp_path)]
    assert (ops.count("QuantizeLinear"), ops.count("DequantizeLinear")) == (3, 1)


def test_a_depthwise_layer_is_quantised_only_after_another(tmp_path):
    net = Net(channels=32)
    net.conv(net.relu(net.conv(net.relu(net.conv("x", 32, 3, group=32)), 32)), 32, 3, group=32)
    session = open_session(net.model(), precision="int8")
    session.set_choices({"calibration": calibrate(net)})
    assert [op for _, op in rewritten(session, tmp_path) if "Conv" in op] == ["Conv", "ConvInteger", "ConvInteger"]


def test_a_patch_embedding_is_quantised_only_if_that_is_forced(tmp_path):
    net = Net()
    net.add("Flatten", net.conv("x", 32, 4, 4, pads=[0] * 4))
    session = quantised(net)
    assert ("int32", "ConvInteger") in rewritten(session, tmp_path)
    session.set_choices(session.choices() | {"layers": dict.fromkeys(net.convs, "int8")})
    assert ("float32", "Conv") in rewritten(session, tmp_path)


def test_only_bytes_are_prepared_and_the_disk_tier_gives_them_back(tmp_path):
    net = Net(channels=256)
    net.conv(net.relu(net.conv("x", 512)), 256)
    statistics, feed = calibrate(net, net.feed(seed=1, batch=4)), net.feed()
    answers = []
    for mode in ("background", "strict", "strict"):  # the first answer is the stand-in's
        session = quantised(net, None, statistics, compile_mode=mode, cache_dir=tmp_path)
        answers.append(session.run(None, feed))
        assert session.stats()["prepared_bytes"] < sum(each.nbytes for each in net.weights.values()) / 2
        assert_close(answers[-1], answers[0], 0)
        del session


# ---- Accuracy ----


def test_unequal_channels_cost_nothing():
    """One scale for the whole image would round the small channels to 0."""
    errors = []
    for spread in (0, 7):
        net = Net(channels=16)
        net.conv(net.relu(net.conv("x", 64, 3, spread=spread)), 32, 3, spread=0)
        errors.append(error(quantised(net, net.convs[1:]), net, net.feed()))
    assert errors[0] < 0.02
    assert errors[1] < 1.2 * errors[0]


def test_the_error_is_less_than_that_of_onnx_runtimes_quantiser(tmp_path):
    from onnxruntime import quantization

    net = resnet()
    samples = iter([net.feed(seed=1, batch=32)])

    class Samples(quantization.CalibrationDataReader):
        def get_next(self):
            return next(samples, None)

    float_model = onnx.shape_inference.infer_shapes(net.model())
    quantization.quantize_static(float_model, tmp_path / "theirs.onnx", Samples(), per_channel=True)
    feed = net.feed(batch=4)
    theirs = relative_error(
        run_onnxruntime(onnx.load(tmp_path / "theirs.onnx"), feed), run_onnxruntime(net.model(), feed)
    )
    assert error(quantised(net), net, feed) < theirs / 2


def test_a_channel_that_the_samples_left_at_zero_still_counts():
    net = Net(channels=16)
    net.conv(net.relu("x"), 32)
    samples = net.feed(seed=1, batch=8)
    samples["x"][:, :4] = -np.abs(samples["x"][:, :4])
    assert error(quantised(net, statistics=calibrate(net, samples)), net, net.feed()) < 0.03


def test_larger_inputs_than_the_samples_are_not_clipped_at_once():
    net = Net(channels=16)
    net.conv(net.relu(net.conv("x", 32)), 32)
    samples = net.feed(seed=1, batch=4, size=7)
    session = quantised(net, net.convs[1:], calibrate(net, samples))
    assert error(session, net, {"x": samples["x"] * 2}) < 0.02


def test_the_mean_of_a_result_is_kept():
    """Rounding errors in weights are the same at every pixel, so they would survive a mean of many."""
    net = Net(channels=64)
    name = net.conv("x", 32, spread=0)
    feed = {"x": net.feed(batch=1, size=64)["x"] + np.float32(3)}
    weights, bias = (net.weights[each].astype(np.float64) for each in net.nodes[0].input[1:])
    exact = np.einsum("nchw,fc->nfhw", feed["x"], weights[..., 0, 0]) + bias[:, None, None]
    wrong = quantised(net, [name], calibrate(net, feed)).run(None, feed)[0] - exact
    assert np.abs(wrong.mean((0, 2, 3))).max() < 0.05 * wrong.std()


# ---- Values that bytes cannot hold ----


@pytest.mark.parametrize("flaw", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("skipped", [0, 1, 4])
def test_a_broken_input_gives_nan_and_spoils_no_other_item(flaw, skipped):
    net = resnet()
    net.add("Flatten", net.add("GlobalAveragePool", net.nodes[-1].output[0]))
    session, feed = quantised(net, net.convs[skipped:]), net.feed(batch=3)
    (sound,) = session.run(None, feed)
    feed["x"][1, 2, 5, 7] = flaw
    (got,) = session.run(None, feed)
    assert np.isnan(got[1]).all()
    assert_close(got[::2], sound[::2], 5e-3 if skipped else 0)


@pytest.mark.parametrize("op", ["Sqrt", "Log"])
@pytest.mark.parametrize("is_joined", [False, True])
def test_a_nan_that_arises_between_the_layers_does_not_vanish(op, is_joined):
    net = Net(channels=16)
    root = net.add(op, net.add("Add", net.conv("x", 16, spread=0), net.constant(12)))
    net.conv(net.concat(net.conv("x", 16), root) if is_joined else root, 16)
    session, feed = quantised(net), net.feed(batch=3)
    (sound,) = session.run(None, feed)
    feed["x"][1, :, 5, 7] = -4 * np.sign(net.weights["w1"][0, :, 0, 0])
    assert np.isnan(run_onnxruntime(net.model(), feed)[0][1]).any()
    (got,) = session.run(None, feed)
    assert np.isnan(got[1]).all()
    assert_close(got[::2], sound[::2], 0)


def test_an_infinity_that_is_masked_before_any_rounding_does_no_harm():
    net = Net(channels=16)
    net.conv(net.add("Max", net.conv("x", 16, spread=0), net.add("Log", net.relu("x"))), 16)
    session = open_session(net.model(), precision="int8")
    session.build([net.feed(seed) for seed in range(1, 4)])
    assert lowered(session, net.feed()) == dict.fromkeys(net.convs, "int8")
    assert error(session, net, net.feed()) < 0.04


def test_filters_that_are_not_finite_stay_as_they_are():
    net = Net(channels=16)
    net.conv("x", 16)
    statistics = calibrate(net)
    net.weights[net.nodes[0].input[1]][3, 5] = np.nan
    assert error(quantised(net, statistics=statistics), net, net.feed()) < 0.03


def test_samples_of_zeros_give_no_format():
    net = Net(channels=16)
    net.conv("x", 16)
    statistics = calibrate(net, {"x": np.zeros((1, 16, 4, 4), np.float32)})
    assert error(quantised(net, statistics=statistics), net, net.feed()) < 0.03


def test_an_empty_batch_and_a_wrong_number_of_channels():
    net = resnet()
    session = open_session(make_model(net.nodes, {"x": (np.float32, None)}, net.nodes[-1].output, net.weights))
    session.set_choices({"layers": dict.fromkeys(net.convs, "int8"), "calibration": calibrate(net)})
    assert session.run(None, net.feed(batch=0))[0].shape == (0, 24, 4, 4)
    with pytest.raises(ValueError, match=net.convs[0]):
        session.run(None, {"x": np.zeros((1, 4, 16, 16), np.float32)})
