"""The `onnxruntime` backend: as the fallback, with every kind of value, and as the way to its providers."""

import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator
from support import (
    BUILD,
    assert_close,
    make_model,
    missing,
    node,
    open_session,
    random,
    require_backend,
    require_package,
    run_onnxruntime,
    run_whole,
    wheel_folder,
)

import ferrule

F32 = np.float32
FLOATS = helper.make_tensor_type_proto(TensorProto.FLOAT, None)
ML = "ai.onnx.ml"


def double_library():
    path = BUILD / "libonnxruntime_double.so"
    if not path.exists():
        missing("the double needs ONNX Runtime's headers; run scripts/onnxruntime-headers.sh")
    return path


@pytest.fixture(autouse=True)
def installed():
    require_backend("onnxruntime")


def backends_of(session):
    return [each["backend"] for each in session.report()["segments"]]


def assert_same_maps(got, expected):
    for one, other in zip(got, expected, strict=True):
        assert one == pytest.approx(other, abs=1e-5)


# ---- The fallback ----


@pytest.mark.parametrize("labels", [np.array([3, 5, 8]), np.array(["low", "médium", "high"])], ids=["ints", "strings"])
@pytest.mark.parametrize("kind", ["linear", "forest"])
def test_a_scikit_learn_pipeline(kind, labels):
    require_package("skl2onnx")
    from skl2onnx import to_onnx
    from sklearn.decomposition import PCA
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    x = random(90, 6)
    classifier = LogisticRegression() if kind == "linear" else RandomForestClassifier(5, max_depth=3, random_state=0)
    pipeline = make_pipeline(StandardScaler(), PCA(4), classifier).fit(x, labels[x[:, :3].argmax(1)])
    session = open_session(to_onnx(pipeline, x[:1]), backends=["onnxruntime"])
    for rows in (7, 1):
        sample = random(rows, 6, seed=1)
        predicted, probabilities = session.run(None, {"X": sample})
        assert predicted.tolist() == pipeline.predict(sample).tolist()
        classes = pipeline.classes_.tolist()
        assert_same_maps(
            probabilities, [dict(zip(classes, row, strict=True)) for row in pipeline.predict_proba(sample)]
        )
    assert any(
        "ZipMap" in each["operators"] for each in session.report()["segments"] if each["backend"] == "onnxruntime"
    )


def test_types_that_only_a_run_tells():
    nodes = [
        node("Inverse", "x", "inverse", domain="com.microsoft"),
        node("Neg", "inverse", "negative"),
        node("Trilu", "negative", "y", domain="com.microsoft"),
        node("ZipMap", "y", "maps", domain=ML, classlabels_int64s=[4, 2]),
    ]
    model = make_model(nodes, {"x": (F32, ["n", 2])}, "y maps")
    session = open_session(model, exclude_ops=["Neg"])
    y, maps = session.run(None, {"x": F32([[-1, 0], [0, -0.5]])})
    assert_close(y, np.array([[1, 0], [0, 2]], F32))
    assert maps == [{4: 1, 2: 0}, {4: 0, 2: 2}]
    assert backends_of(session) == ["onnxruntime", "reference", "onnxruntime", "reference"]


def test_a_foreign_operator_is_tried_first():
    x = random(3, 3)
    model = make_model([node("Inverse", "x", "y", domain="com.microsoft")], {"x": x}, "y")
    assert_close(open_session(model).run(None, {"x": x}), [np.linalg.inv(x.astype(np.float64))])

    model = make_model([node("Levitate", "x", "y", domain="org.example", name="trick")], {"x": x}, "y")
    with pytest.raises(ferrule.UnsupportedError, match=r"(?s)Levitate.*trick"):
        open_session(model)


def test_a_type_without_a_kernel_is_refused():
    x = random(1, 1, 5, 5, dtype=np.float64)
    model = make_model([node("Conv", "x x", "y", name="conv")], {"x": x}, "y")
    session = open_session(model, backends=["onnxruntime"])
    assert "no kernel" in session.refusal("onnxruntime", "conv")
    assert_close(session.run(None, {"x": x}), [np.sum(x * x, keepdims=True)])


def assert_refused(faulty, feed, weights, reason):
    """The node is left to another backend, which gives the answer of ONNX's reference implementation."""
    model = make_model([faulty], feed, "y", weights)
    session = open_session(model, backends=["onnxruntime"])
    assert reason in session.refusal("onnxruntime", faulty.name)
    assert_close(session.run(None, feed), ReferenceEvaluator(model).run(None, feed))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_interpolation_of_integers_is_refused(mode, dtype):
    resize = node("Resize", ["x", "", "", "sizes"], "y", mode=mode, name="resize")
    assert_refused(resize, {"x": np.array([[0, 7, 100]], dtype)}, {"sizes": np.int64([1, 6])}, "interpolates integers")


@pytest.mark.parametrize("rank", [1, 3])
def test_dilated_col2im_is_refused_unless_it_has_two_axes(rank):
    fold = node("Col2Im", "x image block", "y", dilations=[2] * rank, name="fold")
    weights = {"image": np.full(rank, 5), "block": np.full(rank, 2)}
    assert_refused(fold, {"x": random(1, 2**rank, 3**rank)}, weights, "dilates")


@pytest.mark.parametrize(("rank", "mode"), [(1, "linear"), (3, "cubic"), (4, "nearest")])
def test_a_grid_sample_that_would_fail_is_refused(rank, mode):
    feed = {"x": random(1, 1, *[3] * rank), "grid": random(1, *[2] * rank, rank) / 2}
    assert_refused(node("GridSample", "x grid", "y", mode=mode, name="sample"), feed, {}, "samples 2 axes")


@pytest.mark.parametrize("opset", [29, 30])
@pytest.mark.parametrize("backends", [None, ["onnxruntime"]])
def test_a_model_that_is_newer_than_the_library(opset, backends):
    x = random(3, 3)
    nodes = [node("Relu", "x", "r"), node("Add", "r x", "s"), node("Inverse", "s", "y", domain="com.microsoft")]
    model = make_model(nodes, {"x": x}, "y")
    next(each for each in model.opset_import if not each.domain).version = opset
    session = open_session(model, backends=backends)
    assert_close(session.run(None, {"x": x}), [np.linalg.inv(np.maximum(x, 0).astype(np.float64) + x)])
    assert not backends or backends_of(session) == backends


def test_an_operator_whose_function_body_needs_shapes():
    x, weights = random(1, 2, 4), {"w": random(2, 1, 3)}
    model = make_model([node("CausalConvWithState", "x w", "y state")], {"x": x}, "y state", weights, opset=27)
    assert_close(run_whole("onnxruntime", model, {"x": x}), run_onnxruntime(model, {"x": x}))


@pytest.mark.parametrize(
    "draw",
    [
        node("RandomUniformLike", "x", "y", seed=3.0, name="draw"),
        node("Bernoulli", "x", "y", seed=3.0, name="draw"),
        node("Dropout", "x half yes", "y", seed=3, name="draw"),
    ],
    ids=lambda draw: draw.op_type,
)
def test_a_seeded_stream_stays_with_the_session(draw):
    feed = {"x": np.full(64, 0.5, F32)}
    model = make_model([draw], feed, "y", {"half": F32(0.5), "yes": np.True_})
    session, own = open_session(model, backends=["onnxruntime"]), open_session(model)
    assert session.refusal("onnxruntime", "draw")
    for _ in range(2):
        assert_close(session.run(None, feed), own.run(None, feed), 0)
        session.trim()


# ---- Values ----


def test_strings():
    a, b = np.array([["", "nul\0inside"], ["café", "x"]], object), np.array(["", "!"], object)
    model = make_model([node("StringConcat", "a b", "y")], {"a": a, "b": b}, "y")
    assert run_whole("onnxruntime", model, {"a": a, "b": b})[0].tolist() == (a + b).tolist()


@pytest.mark.parametrize("length", [0, 2])
def test_sequences(length):
    sequence = helper.make_sequence_type_proto(FLOATS)
    nodes = [node("SequenceInsert", "items x", "longer"), node("SequenceErase", "longer", "same")]
    model = make_model(nodes, {"items": sequence, "x": (F32, None)}, {"longer": sequence, "same": sequence})
    items, x = [random(size + 1) for size in range(length)], random(2, 2)
    assert_close(run_whole("onnxruntime", model, {"items": items, "x": x}), [[*items, x], items], 0)


def test_a_map_as_input():
    counts = helper.make_map_type_proto(TensorProto.STRING, FLOATS)
    vectorise = node("DictVectorizer", "counts", "y", domain=ML, string_vocabulary=["a", "b", "c"])
    model = make_model([vectorise], {"counts": counts}, "y")
    assert_close(run_whole("onnxruntime", model, {"counts": {"c": 2.0, "a": 1.0}}), [np.array([[1, 0, 2]], F32)])


@pytest.mark.parametrize("value", [None, random(3)], ids=["empty", "full"])
def test_optionals(value):
    optional = helper.make_optional_type_proto(FLOATS)
    nodes = [node("OptionalHasElement", "maybe", "has"), node("Optional", "x", "full")]
    nodes.append(node("Optional", [], "empty", type=FLOATS))
    model = make_model(nodes, {"maybe": optional, "x": (F32, [2])}, {"has": None, "full": optional, "empty": optional})
    has, full, empty = run_whole("onnxruntime", model, {"maybe": value, "x": random(2)})
    assert (has.item(), empty) == (value is not None, None)
    assert_close(full, random(2), 0)


def test_four_bit_integers():
    x = np.array([-8, 7, -1, 0, 3], ml_dtypes.int4)
    nodes = [node("DequantizeLinear", "x two", "real"), node("QuantizeLinear", "real two zero", "y")]
    model = make_model(nodes, {"x": x}, "real y", {"two": F32(2), "zero": np.zeros((), ml_dtypes.int4)})
    real, y = run_whole("onnxruntime", model, {"x": x})
    assert (real.tolist(), y.tolist()) == ([-16, 14, -2, 0, 6], x.tolist())


def test_integer_matmuls_are_exact():
    a, b = np.full((4, 64), 255, np.uint8), np.full((64, 32), 127, np.int8)
    model = make_model([node("MatMulInteger", "a b", "y")], {"a": a}, "y", {"b": b})
    assert_close(run_whole("onnxruntime", model, {"a": a}), [np.full((4, 32), 2_072_640)])


# ---- Settings and providers ----


def test_session_settings_are_passed_through(tmp_path):
    x = np.full(8, 1e-40, F32)
    model = make_model([node("Add", "x x", "y")], {"x": x}, "y")
    settings = {"graph_optimization_level": "basic", "session.optimized_model_filepath": tmp_path / "unused"}
    assert_close(run_whole("onnxruntime", model, {"x": x}, onnxruntime=settings), run_onnxruntime(model, {"x": x}), 0)
    with pytest.raises(ferrule.Error, match=r"graph_optimization_level.*'most'"):
        open_session(model, backends=["onnxruntime"], onnxruntime={"graph_optimization_level": "most"})
    with pytest.raises(ferrule.Error, match=r"custom_ops_library.*absent\.so"):
        open_session(model, backends=["onnxruntime"], onnxruntime={"custom_ops_library": tmp_path / "absent.so"})


@pytest.mark.parametrize("flushes", [False, True])
def test_flush_subnormals(flushes):
    x = np.full(1 << 18, 1e-40, F32)
    model = make_model([node("Add", "x x", "y")], {"x": x}, "y")
    (y,) = run_whole("onnxruntime", model, {"x": x}, threads=2, flush_subnormals=flushes)
    assert (x + x).all()
    np.testing.assert_array_equal(y, 0 * x if flushes else x + x)


@pytest.fixture
def double(tmp_path, monkeypatch):
    """Opens a session on a mock of a GPU build, and gives with it a function that reads what was passed."""
    (real,) = (wheel_folder("onnxruntime") / "capi").glob("libonnxruntime.so*")
    log = tmp_path / "log"
    monkeypatch.setenv("DOUBLE_REAL_LIBRARY", str(real))
    monkeypatch.setenv("DOUBLE_LOG", str(log))
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")

    def last(what):
        lines = [line.split() for line in log.read_text().splitlines()]
        return dict(pair.split("=") for pair in [words for first, *words in lines if first == what][-1])

    def open_on(provider, settings=None, **options):
        nodes = [node("MatMul", "x w", "product"), node("Add", "product bias", "sum"), node("Mul", "sum mask", "y")]
        inputs = {"x": (F32, ["n", "length", 8]), "bias": (F32, [4]), "mask": (F32, ["n", 1, 1])}
        model = make_model(nodes, inputs, "y", {"w": random(8, 4)})
        settings = {"library": double_library()} | (settings or {})
        return open_session(model, device=f"onnxruntime:{provider}", onnxruntime=settings, require_full=True, **options)

    return open_on, last


def feed(n, length):
    return {"x": random(n, length, 8), "bias": random(4), "mask": random(n, 1, 1)}


def test_tensorrt_gets_its_profile_from_a_range(double):
    open_on, last = double
    session = open_on("TensorRT", {"trt_max_workspace_size": 1024}, threads=2)
    session.build([feed(1, 4), feed(2, 16), feed(2, 16), feed(8, 64)], "range")
    assert last("tensorrt") == {
        "trt_profile_min_shapes": "i0:1x4x8,i2:1x1x1",
        "trt_profile_opt_shapes": "i0:2x16x8,i2:2x1x1",
        "trt_profile_max_shapes": "i0:8x64x8,i2:8x1x1",
        "trt_max_workspace_size": "1024",
    }
    assert (last("appended"), last("session")) == ({"provider": "tensorrt"}, {"threads": "2"})
    sample = feed(3, 9)
    assert_close(session.run(None, sample), [(sample["x"] @ random(8, 4) + sample["bias"]) * sample["mask"]])


@pytest.mark.parametrize(
    ("provider", "precision", "expected"),
    [
        ("TensorRT", "f32", {}),
        ("TensorRT", "f16", {"trt_fp16_enable": "1"}),
        ("TensorRT", "int8", {"trt_bf16_enable": "1"}),
        ("CUDA", "f32", {"use_tf32": "0", "cudnn_conv_algo_search": "DEFAULT"}),
        ("CUDA", "tf32", {"use_tf32": "1"}),
    ],
)
def test_providers_keep_float32_unless_precision_is_lowered(double, provider, precision, expected):
    open_on, last = double
    open_on(provider, {"device_id": 1}, precision=precision).run(None, feed(1, 2))
    assert last(provider.lower()) == expected | {"device_id": "1"}


@pytest.mark.parametrize("override", [None, "1"])
def test_tensorrt_is_refused_where_it_would_round_to_tf32(double, monkeypatch, override):
    open_on, _ = double
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE")
    if override:
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
    with pytest.raises(ferrule.Error, match=r"NVIDIA_TF32_OVERRIDE=0.*precision=tf32"):
        open_on("TensorRT")
    open_on("TensorRT", precision="tf32").run(None, feed(1, 2))


def test_tensorrt_does_without_a_profile_if_it_cuts_the_graph(double, monkeypatch, caplog):
    open_on, last = double
    monkeypatch.setenv("DOUBLE_CUTS_GRAPH", "1")
    session = open_on("TensorRT")
    session.build([feed(1, 4), feed(8, 64)], "range")
    assert (last("tensorrt"), caplog.text.count("without the profile")) == ({}, 1)
    sample = feed(3, 9)
    assert_close(session.run(None, sample), [(sample["x"] @ random(8, 4) + sample["bias"]) * sample["mask"]])
    assert backends_of(session) == ["onnxruntime"]


@pytest.mark.parametrize(("provider", "name"), [("Xnnpack", "XNNPACK"), ("QNN", "QNN")])
def test_a_provider_is_asked_for_by_its_short_name(double, provider, name):
    open_on, last = double
    open_on(provider).run(None, feed(1, 2))
    assert last("appended") == {"provider": name}


def test_the_real_library_takes_a_short_name():
    x = random(3)
    session = open_session(make_model([node("Neg", "x", "y")], {"x": x}, "y"), device="onnxruntime:Azure")
    assert_close(session.run(None, {"x": x}), [-x])
    assert session.report()["segments"][0]["device"] == "onnxruntime:Azure"


# ---- Telemetry and the environment ----


def test_telemetry_is_off_from_the_start_and_the_environment_is_untouched(double, tmp_path):
    """It is the double that sees no variable. The real library behind it stays quiet in any case, since CI is set."""
    script = """if True:
        import ctypes, ferrule, itertools, os, sys
        def environment():
            entries = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
            return dict(os.environ), list(itertools.takewhile(bool, (entries[i] for i in itertools.count())))
        before = environment()
        assert ferrule.devices(backends=["onnxruntime"], onnxruntime={"library": sys.argv[1]})[0]["available"]
        assert environment() == before"""
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    command = [sys.executable, "-c", script, double_library()]
    subprocess.run(command, env=environment | {"CI": "true"}, check=True)
    assert (tmp_path / "log").read_text().splitlines() == ["start disabled=1", "DisableTelemetryEvents"]


def test_nothing_that_we_ship_can_change_the_environment():
    package = wheel_folder("ferrule")
    binaries = [*package.rglob("*.so*"), package / "bin" / "ferrule", *BUILD.glob("libferrule*.so")]
    imports = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *binaries], text=True)
    names = {word.partition("@")[0] for word in imports.split()}
    assert "dlopen" in names
    assert not names & {"setenv", "putenv", "unsetenv", "clearenv"}
