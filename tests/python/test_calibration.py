"""`build(feeds)` in a session whose layers are in int8."""

import numpy as np
import onnx
import pytest
from support import make_model, node, open_session, random, run_cli, run_onnxruntime

NODES = [
    node("Conv", "x w0", "a", name="first", pads=[1] * 4),
    node("Relu", "a", "b"),
    node("Conv", "b w1", "y", name="second"),
]
WEIGHTS = {"w0": random(32, 16, 3, 3) / 12, "w1": random(16, 32, 1, 1) / 6}
INPUT = {"x": (np.float32, ["batch", 16, "height", 12])}
MODEL = make_model(NODES, INPUT, "y", WEIGHTS)


def feeds(count=8, first=0):
    return [{"x": random(1 + seed % 2, 16, 10 + seed % 3, 12, seed=seed)} for seed in range(first, first + count)]


def calibration(session):
    return {entry["value"]: entry for entry in session.choices()["calibration"]}


def calibrated(samples, model=MODEL, **options):
    session = open_session(model, precision="int8", **options)
    session.build(samples)
    return session


def error(session, model, feed):
    (expected,) = run_onnxruntime(model, feed)
    return np.linalg.norm(session.run(None, feed)[0] - expected) / np.linalg.norm(expected)


def assert_same_calibration(a, b):
    assert a.keys() == b.keys() != set()
    for name in a:
        for statistic in ("lowest", "highest", "mean", "rms"):
            np.testing.assert_allclose(a[name][statistic], b[name][statistic], rtol=1e-4, atol=1e-5)


def test_the_statistics_are_those_of_all_samples_in_float32():
    session = open_session(MODEL, precision="int8")
    report = session.build(feeds())
    assert (report["calibrated"], report["max_error"]) == (["convolutions"], None)
    assert (report["samples"]["calibration"], report["samples"]["held_back"]) == (8, 2)
    assert report["error"] < 0.05

    tapped, expected = make_model(NODES, INPUT, "a b y", WEIGHTS), {}
    runs = [[feed["x"], *run_onnxruntime(tapped, feed)] for feed in feeds()]
    for name, values in zip("xaby", zip(*runs, strict=True), strict=True):
        rows = np.concatenate([value.swapaxes(0, 1).reshape(value.shape[1], -1) for value in values], 1, dtype=float)
        expected[name] = {"lowest": rows.min(1), "highest": rows.max(1), "mean": rows.mean(1)}
        expected[name]["rms"] = np.sqrt((rows**2).mean(1))
    assert_same_calibration(calibration(session), expected)
    assert error(session, MODEL, feeds(1, first=100)[0]) < 0.05


def test_the_order_of_the_samples_does_not_matter():
    assert calibration(calibrated(feeds())) == calibration(calibrated(feeds()[::-1]))


@pytest.mark.parametrize("poison", [np.nan, np.inf, 1e30, 1e5])
@pytest.mark.parametrize("seed", range(100, 103))  # so that some are held back, and some are not
def test_a_wild_sample_is_left_out(poison, seed):
    (wild,) = feeds(1, first=seed)
    wild["x"][0, 3, 4, 5] = poison
    assert_same_calibration(calibration(calibrated([*feeds(), wild])), calibration(calibrated(feeds())))


def test_a_value_that_is_never_finite_gets_no_calibration():
    samples = feeds()
    for feed in samples:
        feed["x"][0, 0, 0, 0] = np.inf
    session = calibrated(samples)
    assert "x" not in calibration(session)
    assert error(session, MODEL, feeds(1)[0]) < 0.05


def test_feeds_that_only_show_shapes_calibrate_nothing():
    session = calibrated([{"x": np.zeros((1, 16, 12, 12), np.float32)}, {"x": np.ones((4, 16, 12, 12), np.float32)}])
    assert not calibration(session)
    assert session.profiles()["inputs"][-1]["x"]["max"] == [4, 16, 12, 12]


def test_one_sample_calibrates_with_a_warning(caplog):
    assert calibration(calibrated(feeds(1)))
    assert "calibrating from one sample" in caplog.text


def test_a_calibration_that_ruins_the_held_back_samples_is_not_used(caplog):
    """No one scale suits samples whose sizes go from 1 to 2^-24."""
    samples = [{"x": feed["x"] * np.float32(2.0 ** -(i * 1.6))} for i, feed in enumerate(feeds(16))]
    session = calibrated(samples)
    assert not calibration(session)
    assert "calibrated scales ruin" in caplog.text
    assert max(error(session, MODEL, feed) for feed in samples) < 0.05


def test_a_convolution_that_is_little_of_the_work_gets_no_calibration_that_adds_error(caplog):
    nodes = [node("Conv", "x w0", "a", pads=[1] * 4), node("MatMul", "a wide", "y")]
    model = make_model(nodes, {"x": (np.float32, [1, 16, 4, 128])}, "y", WEIGHTS | {"wide": random(128, 2048)})
    samples = [{"x": random(1, 16, 4, 128, seed=i) * np.float32(0.75**i)} for i in range(12)]
    assert "x" not in calibration(calibrated(samples, model))
    assert not caplog.text


def test_only_int8_is_calibrated_and_a_later_build_replaces_the_calibration():
    session = open_session(MODEL, precision="f16")
    assert session.build(feeds()) is None
    session.set_choices({"layers": {"first": "int8"}})
    session.build(feeds())
    before = session.choices()
    assert before["layers"] == {"first": "int8", "second": None}
    assert session.build() is None
    assert session.choices() == before
    session.build({"x": 2 * feed["x"]} for feed in feeds())
    np.testing.assert_allclose(
        calibration(session)["x"]["highest"], np.multiply(before["calibration"][0]["highest"], 2), rtol=1e-6
    )


def test_the_command_calibrates_from_files_but_not_from_random_inputs(tmp_path):
    onnx.save(MODEL, tmp_path / "model.onnx")
    files = [tmp_path / f"{i}.npz" for i in range(4)]
    for file, feed in zip(files, feeds(4), strict=True):
        np.savez(file, **feed)
    command = ["build", tmp_path / "model.onnx", "--precision", "int8", "-o", tmp_path / "model.ferrule"]
    assert "Calibrated the convolutions from 4 samples" in run_cli(*command, *files).stdout
    assert calibration(open_session(tmp_path / "model.ferrule")) == calibration(calibrated(feeds(4)))
    run_cli(*command, "--shape", "1x16x12x12")
    assert not calibration(open_session(tmp_path / "model.ferrule"))
