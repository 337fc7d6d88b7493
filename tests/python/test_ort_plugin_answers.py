"""Adding the plug-in changes no answer: not for any of ONNX's cases, any element type or any source of weights."""

import itertools
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper
from onnx_cases import fed_inputs, load_suite, with_constant_inputs
from plugin_host import NAME, groups, host_settings, open_alone, open_hosted, plugin_devices, run_any_type
from support import ROOT, assert_close, make_graph, make_model, node, random
from test_onnx_suite import assert_same

HOST_OPSET = 28  # the newest that the release of onnxruntime in requirements-dev.txt loads
HOST_ERROR = 1e-6  # the host's Tanh is right only to a few parts in 1e7, which shows where 1 is then added
SHARDS = 4

# ---- ONNX's cases ----


def as_the_host_loads_it(model):
    """Most cases of a newer opset are valid in the host's too. No stored output is used, so the meaning may change."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    model.ir_version = max(model.ir_version, 4)  # before that, every weight is also an input
    for opset in model.opset_import:
        opset.version = min(opset.version, HOST_OPSET)
    return model


def loads_alone(model):
    try:
        return bool(open_alone(model))
    except Exception:
        return False


def feed_of(model, inputs):
    return {port.name: value for port, value in zip(fed_inputs(model), inputs, strict=True)}


@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_node_case_that_the_host_runs_keeps_its_answer(shard):
    cases = load_suite("node")[shard::SHARDS]
    runs, taken, failures = 0, {"fed": 0, "constant": 0}, []
    for case, model, inputs, _ in cases:
        model = as_the_host_loads_it(model)
        try:
            expected = run_any_type(open_alone(model), feed_of(model, inputs))
        except Exception:
            continue
        runs += 1
        case = case._replace(atol=max(case.atol, HOST_ERROR))
        for form, (variant, fed) in ("fed", (model, inputs)), ("constant", with_constant_inputs(model, inputs)):
            try:
                if form == "fed" or len(fed) < len(inputs):
                    session = open_hosted(variant, min_segment_size=1, cache_dir="")
                    assert_same(run_any_type(session, feed_of(variant, fed)), expected, case)
                taken[form] += bool(groups(session))
            except Exception as error:
                if form == "constant" and not loads_alone(variant):
                    continue
                failures.append(f"{case.name}, inputs {form}: {' '.join(str(error).split())[:300]}")
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    print(f"of {len(cases)} cases the host runs {runs}, and the plug-in takes nodes of {taken}")
    assert runs > 0.8 * len(cases) and min(taken.values()) > 0.65 * runs


# ---- Element types ----

ELEMENTS = [
    *("FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16", "BOOL"),
    *(f"{sign}INT{bits}" for sign in ("", "U") for bits in (2, 4, 8, 16, 32, 64)),
    *("FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ", "FLOAT8E8M0"),
]


@pytest.mark.parametrize("count", [7, 70_001], ids=["within the model", "in a file"])
@pytest.mark.parametrize("element", ELEMENTS)
def test_a_weight_of_any_type_keeps_its_values(element, count):
    dtype = helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(element))
    values = [1, 2, 0.5, 4, 1] if "E8M0" in element else [0, 1, 3, 2, 1] if element[0] == "U" else [0, 1, -1, -2, 1]
    weight, x = np.resize(values, count).astype(dtype), random(count)
    nodes = [node("Cast", "w", "wide", to=TensorProto.FLOAT), node("Mul", "x wide", "y")]
    session = open_hosted(make_model(nodes, {"x": x}, "y", {"w": weight}, opset=25))
    assert_close(session.run(None, {"x": x}), [x * weight.astype(np.float32)])
    assert groups(session) == [["Cast", "Mul"]]


@pytest.mark.parametrize("element", ELEMENTS)
def test_a_tensor_of_any_type_crosses_the_border_or_stays_with_the_host(element):
    to = TensorProto.DataType.Value(element)
    x = np.array([1, 1, 2, 1, 2] if "E8M0" in element else [0, 1, 1, 0, 1]).astype(helper.tensor_dtype_to_np_dtype(to))
    nodes = [node("Cast", "x", "a", to=TensorProto.FLOAT), node("Mul", "a a", "b"), node("Cast", "b", "y", to=to)]
    model = make_model(nodes, {"x": x}, {"y": x}, opset=25)
    session = open_hosted(model, backends="reference", min_segment_size=1)
    (got,), (expected,) = (run_any_type(each, {"x": x}) for each in (session, open_alone(model)))
    assert (got.dtype, got.tobytes()) == (expected.dtype, expected.tobytes())
    is_packed = element.endswith(("INT2", "INT4"))
    assert groups(session) == [["Mul"] if is_packed else ["Cast", "Cast", "Mul"]]


# ---- Weights that the application supplies ----

X = random(3, 96)
OWN = {"first": random(96, 96), "bias": random(96), "second": random(96, 96, seed=1)}
OTHER = {name: random(*weight.shape, seed=2) for name, weight in OWN.items()}
LAYERS = [node("MatMul", "x first", "a"), node("Add", "a bias", "b"), node("MatMul", "b second", "y")]


def layers(weights=OWN):
    return make_model(LAYERS, {"x": X}, {"y": X}, weights)


def check_layers(session, *replaced, feed=None):
    weights = OWN | {name: OTHER[name] for name in replaced}
    expected = (X.astype(np.float64) @ weights["first"] + weights["bias"]) @ weights["second"]
    assert_close(session.run(None, {"x": X} | (feed or {})), [expected])


def save_with_data(model, folder):
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="data", size_threshold=0)
    return folder / "model.onnx"


@pytest.mark.parametrize("optimise", [False, True])
@pytest.mark.parametrize("stored", ["inside", "outside"])
@pytest.mark.parametrize("name", ["first", "second"])
def test_add_initializer(name, stored, optimise, tmp_path):
    settings, value = host_settings(optimise), onnxruntime.OrtValue.ortvalue_from_numpy(OTHER[name])
    settings.add_initializer(name, value)
    session = open_hosted(layers() if stored == "inside" else save_with_data(layers(), tmp_path), settings=settings)
    check_layers(session, name)
    assert len(groups(session)) == 1


@pytest.mark.parametrize("chosen_by", ["name", "device"])
def test_add_initializer_after_the_plugin_is_chosen_and_a_later_write_to_its_memory(chosen_by):
    settings, bias, devices = host_settings(), OWN["bias"].copy(), plugin_devices()
    if chosen_by == "device":
        settings.add_provider_for_devices(devices, {})
    settings.add_initializer("bias", value := onnxruntime.OrtValue.ortvalue_from_numpy(bias))
    providers = [NAME] if chosen_by == "name" else None
    session = onnxruntime.InferenceSession(layers().SerializeToString(), settings, providers)
    check_layers(session)
    value.update_inplace(OTHER["bias"])
    check_layers(session, "bias")
    assert groups(session) == [["MatMul"], ["MatMul"]]


def test_add_initializer_reaches_bodies():
    model = make_model([], {"x": X, "go": (bool, [])}, {"z": X}, OWN)
    other = make_graph([node("MatMul", "x second", "unused")], {}, {"unused": X})
    branches = {"then_branch": make_graph(LAYERS, {}, {"y": X}), "else_branch": other}
    model.graph.node.append(node("If", "go", "z", **branches))
    settings, value = host_settings(), onnxruntime.OrtValue.ortvalue_from_numpy(OTHER["first"])
    settings.add_initializer("first", value)
    session = open_hosted(model, settings=settings)
    check_layers(session, "first", feed={"go": np.array(True)})
    assert groups(session) == [["Add", "MatMul"], ["MatMul"]]


def test_add_external_initializers_beat_the_file(tmp_path):
    settings, names = host_settings(), ["first", "bias"]
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(OTHER[name]) for name in names]
    settings.add_external_initializers(names, values)
    session = open_hosted(save_with_data(layers(), tmp_path), settings=settings)
    check_layers(session, *names)
    assert groups(session) == [["Add", "MatMul", "MatMul"]]


@pytest.mark.parametrize("directly", "01")
def test_files_in_memory_beat_the_file(directly, tmp_path):
    data = save_with_data(layers(OTHER), tmp_path / "other").with_name("data").read_bytes()
    settings = host_settings(entries={"session.use_external_initializer_file_buffers_directly": directly})
    settings.add_external_initializers_from_files_in_memory(["data"], [data], [len(data)])
    session = open_hosted(save_with_data(layers(), tmp_path), settings=settings)
    check_layers(session, *OTHER)
    assert groups(session) == [["Add", "MatMul", "MatMul"]]


def test_a_lora_adapter_replaces_a_weight_for_one_run(tmp_path):
    model = layers()
    model.graph.input.append(helper.make_tensor_value_info("second", TensorProto.FLOAT, [96, 96]))
    stored, adapter, options = onnxruntime.AdapterFormat(), onnxruntime.LoraAdapter(), onnxruntime.RunOptions()
    stored.set_parameters({"second": onnxruntime.OrtValue.ortvalue_from_numpy(OTHER["second"])})
    stored.export_adapter(str(tmp_path / "adapter"))
    adapter.Load(str(tmp_path / "adapter"))
    options.add_active_adapter(adapter)
    session = open_hosted(model)
    assert_close(session.run(None, {"x": X}, options), open_alone(model).run(None, {"x": X, "second": OTHER["second"]}))
    check_layers(session)
    assert groups(session) == [["Add", "MatMul", "MatMul"]]


def test_a_sparse_weight():
    model, kept = layers({name: OWN[name] for name in ("first", "second")}), np.arange(96)
    values, indices = onnx.numpy_helper.from_array(OWN["bias"], "bias"), onnx.numpy_helper.from_array(kept)
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [96]))
    check_layers(session := open_hosted(model))
    assert groups(session) == [["Add", "MatMul", "MatMul"]]


# ---- Forms on which the two differ, each beside a like one on which they agree ----

IMAGE = random(1, 2, 7, 8)
BYTES = np.abs(IMAGE * 40).astype(np.uint8)
SAME = {"auto_pad": "SAME_UPPER"}


def form(op, x, *weights, outputs="y", **attributes):
    named = {f"w{index}": each for index, each in enumerate(weights) if each is not None}
    inputs = ["x", *(f"w{index}" if each is not None else "" for index, each in enumerate(weights))]
    return make_model([node(op, inputs, outputs, **attributes)], {"x": x}, outputs, named, opset=23), x


FORMS = {
    "negative padding of a pool": [
        form("AveragePool", IMAGE, kernel_shape=[2, 2], strides=[step, step], **SAME) for step in (4, 3)
    ],
    "negative padding of a convolution": [
        form("Conv", IMAGE, random(2, 2, size, size), strides=[4, 4], **SAME) for size in (1, 3)
    ],
    "dilated padding": [form("MaxPool", IMAGE, kernel_shape=[3, 3], dilations=[gap, gap], **SAME) for gap in (2, 1)],
    "scales that keep the shape": [
        form("Resize", IMAGE, None, np.float32([1, 1, scale, 1.1]), mode="linear") for scale in (1.1, 2)
    ],
    "interpolated integers": [
        form("Resize", BYTES, None, np.float32([1, 1, 2, 2]), mode=mode) for mode in ("linear", "nearest")
    ],
    "a missing bound": [
        form("Clip", np.float32([np.inf, -np.inf, 2]), np.float32(0), top) for top in (None, np.float32(6))
    ],
    "minus infinity in a sum of exponentials": [
        form(op, np.float32([[-np.inf, 1], [-120, 2]]), np.int64([0])) for op in ("ReduceLogSumExp", "ReduceMax")
    ],
    "unsorted": [form("TopK", random(4, 50), np.int64([20]), outputs="y i", sorted=order) for order in (0, 1)],
    "scores": [
        form("Attention", IMAGE, IMAGE, IMAGE, outputs=outputs, is_causal=1, qk_matmul_output_mode=2)
        for outputs in ("y keys values scores", "y")
    ],
    "dropout": [form("Dropout", IMAGE, np.float32(0.5), np.array(trains), seed=3) for trains in (True, False)],
}


@pytest.mark.parametrize("name", FORMS)
def test_a_form_on_which_they_differ_stays_with_the_host(name):
    for (model, x), is_taken in zip(FORMS[name], (False, True), strict=True):
        session = open_hosted(model, backends="reference")
        assert_close(session.run(None, {"x": x}), open_alone(model).run(None, {"x": x}))
        assert bool(groups(session)) == is_taken


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize(("bits", "block"), [(2, 32), *itertools.product([4, 8], [16, 32, 256, 512])])
def test_low_bit_weights_meet_inputs_that_are_rounded_as_the_host_rounds_them(level, bits, block):
    weights = np.random.default_rng(0).integers(256, size=(24, 512 // block, block * bits // 8), dtype=np.uint8)
    sizes = {"K": 512, "N": 24, "bits": bits, "block_size": block, "accuracy_level": level}
    model, x = form("MatMulNBits", random(3, 512), weights, random(24 * 512 // block), domain="com.microsoft", **sizes)
    session = open_hosted(model, backends="reference" if bits == 2 else "cpu")
    assert_close(session.run(None, {"x": x}), open_alone(model).run(None, {"x": x}))
    assert bool(groups(session)) == (level == 0 or (bits >= 4 and block <= 256))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    "draw",
    [
        node("RandomNormal", "", "noise", shape=[3, 96], seed=1.0),
        node("RandomUniform", "", "noise", shape=[3, 96], seed=1.0),
        node("RandomNormalLike", "x", "noise", seed=1.0),
        node("RandomUniformLike", "x", "noise", seed=1.0),
        node("Bernoulli", "x", "noise", seed=1.0),
        node("Multinomial", "x", "noise", sample_size=96, seed=1.0),
    ],
    ids=lambda draw: draw.op_type,
)
def test_seeded_draws_are_the_hosts_in_every_run(draw, backend):
    nodes = [draw, node("Cast", "noise", "a", to=TensorProto.FLOAT), node("MatMul", "a first", "y")]
    model, feed = make_model(nodes, {"x": X}, "y", {"first": OWN["first"]}), {"x": np.abs(X) % 1}
    session, alone = open_hosted(model, backends=backend), open_alone(model)
    for _ in range(3):
        assert_close(session.run(None, feed), alone.run(None, feed))
    assert "MatMul" in groups(session)[-1]


# ---- The host's settings ----


@pytest.mark.parametrize("flushes", "01")
def test_subnormals_are_flushed_if_the_host_flushes_them(flushes):
    """The host sets the mode of the first thread that makes a session, once and for good."""
    script = f"""
import numpy as np
from concurrent.futures import ThreadPoolExecutor
from plugin_host import groups, open_hosted
from support import make_model, node
x = np.full((256, 256), 1e-40, "f")
model = make_model([node("MatMul", "x w", "y")], {{"x": x}}, "y", {{"w": np.eye(256, dtype="f") * 1e30}})
with ThreadPoolExecutor(1) as other:
    session = other.submit(open_hosted, model, entries={{"session.set_denormal_as_zero": "{flushes}"}}, threads=2)
session = session.result()
print(groups(session), np.unique(session.run(None, {{"x": x}})[0] == 0))
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT / "tests/python", capture_output=True, text=True)
    assert result.stdout == f"[['MatMul']] {np.array([flushes == '1'])}\n", result.stderr
