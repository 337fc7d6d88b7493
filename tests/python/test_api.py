"""The Python package: sessions, options, errors, and what goes in and comes out."""

import gc
import logging
import pickle
import subprocess
import sys
import weakref

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from support import assert_close, make_model, node, open_session, random, require_backend, run_onnxruntime

import ferrule

WEIGHT = random(4, 3)
FLOATS = helper.make_tensor_type_proto(TensorProto.FLOAT, None)


def linear():
    nodes = [node("MatMul", "x w", "y", name="product"), node("Relu", "y", "z", name="relu")]
    outputs = {"y": (np.float32, ["n", 3]), "z": (np.float32, [None, 3])}
    return make_model(nodes, {"x": (np.float32, ["n", 4])}, outputs, {"w": WEIGHT})


def identity(like):
    return open_session(make_model([node("Identity", "x", "y")], {"x": like}, {"y": like}, opset=25))


@pytest.fixture(scope="module")
def session():
    return open_session(linear())


def check_still_runs(session):
    x = random(2, 4)
    assert_close(session.run(None, {"x": x}), [x @ WEIGHT, np.maximum(x @ WEIGHT, 0)])


# ---- Opening ----


@pytest.mark.parametrize("form", ["proto", "bytes", "bytearray", "memoryview", "path", "str"])
def test_opens_every_form_of_model(form, tmp_path):
    path = tmp_path / "mödel 1.onnx"
    onnx.save(linear(), path)
    data = path.read_bytes()
    forms = {"proto": linear(), "bytes": data, "bytearray": bytearray(data), "memoryview": memoryview(data)}
    check_still_runs(ferrule.InferenceSession((forms | {"path": path, "str": str(path)})[form]))


@pytest.mark.parametrize(
    ("model", "options", "kind", "builtin", "message"),
    [
        ("no/such.onnx", {}, ferrule.FileError, OSError, "no/such.onnx"),
        ("a\0b", {}, ferrule.InvalidArgumentError, ValueError, "NUL"),
        (b"<!DOCTYPE html><html></html>", {}, ferrule.InvalidModelError, ValueError, "HTML"),
        (42, {}, ferrule.InvalidArgumentError, ValueError, "path, bytes or a ModelProto"),
        (linear(), {"thread": 2}, ferrule.InvalidArgumentError, ValueError, "'threads'"),
        (linear(), {"compile_mode": "strikt"}, ferrule.InvalidArgumentError, ValueError, "'strict'"),
    ],
    ids=["missing", "nul", "html", "number", "option", "value"],
)
def test_errors_of_opening(model, options, kind, builtin, message):
    with pytest.raises(kind, match=message) as caught:
        ferrule.InferenceSession(model, **options)
    assert isinstance(caught.value, ferrule.Error) and isinstance(caught.value, builtin)
    assert type(pickle.loads(pickle.dumps(caught.value))) is kind


def test_a_session_that_was_never_opened_refuses_calls():
    with pytest.raises(RuntimeError, match="never opened"):
        ferrule.InferenceSession.__new__(ferrule.InferenceSession).run(None, {})


def test_an_argument_beats_the_environment(monkeypatch):
    monkeypatch.setenv("FERRULE_BACKENDS", "reference")
    assert open_session(linear(), backends=None).report()["segments"][0]["backend"] == "reference"
    assert open_session(linear(), backends=["cpu"]).report()["segments"][0]["backend"] == "cpu"


def test_placement_is_a_dict_and_refusals_are_explained():
    session = open_session(linear(), placement={"rel*": "reference"})
    assert [each["backend"] for each in session.report(dry_run=True)["segments"]] == ["cpu", "reference"]
    assert "reference" in session.summary()
    assert session.refusal("reference", "relu") is None
    check_still_runs(session)


def test_device_blocks_nest_and_yield_to_an_argument():
    def backend(**options):
        return open_session(linear(), **options).report()["segments"][0]["backend"]

    with ferrule.device("reference"):
        with ferrule.device("cpu"):
            assert backend() == "cpu"
        assert (backend(), backend(device="cpu")) == ("reference", "cpu")
    assert backend() == "cpu"
    with ferrule.device("cpu:9"), pytest.raises(ferrule.Error, match="cpu:9"):
        backend()


def test_devices_and_operators():
    assert {"cpu", "reference"} <= {each["name"] for each in ferrule.devices() if each["available"]}
    assert "Conv" in {row["op"] for row in ferrule.operators(backends=["reference"])}


def test_vendor_libraries_are_found_without_importing_their_packages():
    require_backend("openvino")
    script = """if True:
        import sys, ferrule
        assert any(each["backend"] == "openvino" and each["available"] for each in ferrule.devices())
        assert not {"openvino", "onnxruntime", "onnx", "ml_dtypes"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", script], check=True)


# ---- Running ----


def test_outputs_by_name_and_arguments_by_keyword(session):
    x = random(2, 4)
    y, z = x @ WEIGHT, np.maximum(x @ WEIGHT, 0)
    assert_close(session.run(["z", "y"], {"x": x}), [z, y])
    assert_close(session.run(("z",), input_feed={"x": x}), [z])
    assert_close(session.run(input_feed={"x": x}, run_options=None, output_names=[]), [y, z])
    for call in (lambda: session.run({"x": x}), lambda: session.run(None, feed={"x": x})):
        with pytest.raises(TypeError, match="output_names, input_feed"):
            call()


def misaligned(array):
    result = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    result[...] = array
    return result


class ArrayLike:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


LAYOUTS = {
    "fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "big-endian": lambda x: x.astype(">f4"),
    "misaligned": misaligned,
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "unpickled": lambda x: pickle.loads(pickle.dumps(x)),
    "subclass": lambda x: x.view(np.recarray),
    "list": lambda x: x.tolist(),
    "memoryview": memoryview,
    "array-like": ArrayLike,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_is_accepted(session, layout):
    x = random(5, 4)
    assert_close(session.run(["y"], {"x": LAYOUTS[layout](x)}), [x @ WEIGHT])


@pytest.mark.parametrize("submit", [False, True])
def test_contiguous_inputs_are_not_copied(submit, tmp_path):
    """The input is a read-only map of a sparse file, far larger than any memory."""
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(1 << 39)
    x = np.asarray(np.memmap(tmp_path / "sparse", np.float32, "r"))
    session = open_session(make_model([node("Gather", "x i", "y")], {"x": (np.float32, ["n"])}, "y", {"i": [7, -1]}))
    outputs = session.submit(None, {"x": x}).result() if submit else session.run(None, {"x": x})
    assert outputs[0].tolist() == [0, 0]


def test_the_caller_owns_the_outputs():
    x = random(3)
    session = open_session(make_model([node("Identity", "x", "y")], {"x": x}, "x y w", {"w": np.float32([1, 2])}))
    for _ in range(2):
        outputs = session.run(None, {"x": x})
        assert_close(outputs, [random(3), random(3), np.float32([1, 2])])
        assert not np.shares_memory(outputs[0], outputs[1])
        for output in outputs:
            assert output.flags.c_contiguous and output.flags.aligned
            output.flags.writeable = False
            output.flags.writeable = True
            output[...] = 9
    del session
    gc.collect()
    assert outputs[1].tolist() == [9, 9, 9]


NUMPY_TYPES = "bool int8 int16 int32 int64 longlong uint8 uint16 uint32 uint64 float16 float32 float64 complex64"
ML_TYPES = "bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz int4 uint4 float4_e2m1fn int2 uint2"


@pytest.mark.parametrize("dtype", [*NUMPY_TYPES.split(), *(getattr(ml_dtypes, name) for name in ML_TYPES.split())])
def test_every_element_type_passes_through(dtype):
    session = identity((dtype, None))
    for x in (np.array([[-1, 0, 1]]).astype(dtype), np.ones((), dtype), np.ones((0, 2), dtype)):
        (y,) = session.run(None, {"x": x})
        assert y.dtype == x.dtype and y.shape == x.shape and y.tolist() == x.tolist()


def test_strings():
    session = identity((object, None))
    texts = [["", "naïve"], ["a\0b", "日本語"]]
    for x in (texts, np.array(texts), np.array(texts, object), np.char.encode(np.array(texts), "utf-8")):
        (y,) = session.run(None, {"x": x})
        assert y.dtype == object and y.tolist() == texts
    with pytest.raises(ferrule.InvalidArgumentError, match=r"input 'x'.*int"):
        session.run(None, {"x": np.array(["a", 1], object)})


def test_sequences_are_lists_and_optionals_may_be_none():
    items = [random(2), random(3, 1)]
    sequences = identity(helper.make_sequence_type_proto(FLOATS))
    assert_close(sequences.run(None, {"x": items})[0], items)
    assert sequences.run(None, {"x": []}) == [[]]
    with pytest.raises(ferrule.InvalidArgumentError, match="expected a list"):
        sequences.run(None, {"x": items[0]})
    optionals = identity(helper.make_optional_type_proto(FLOATS))
    assert optionals.run(None, {"x": None}) == [None]
    assert_close(optionals.run(None, {"x": items[0]}), items[:1])


@pytest.mark.parametrize(("key_type", "x"), [(TensorProto.INT64, {3: 0.5, 1: 2.0}), (TensorProto.STRING, {"a": 1.0})])
def test_maps_are_dicts(key_type, x):
    like = helper.make_map_type_proto(key_type, FLOATS)
    assert open_session(make_model([], {"x": like}, {"x": like})).run(None, {"x": x}) == [x]


def test_python_numbers_take_the_declared_type_unless_that_changes_them():
    session = identity((np.int32, None))
    for x in (7, [1, 2], [True], [2.0], []):
        assert_close(session.run(None, {"x": x}), [np.array(x, np.int32)])
    for x in (0.5, [2**31], [float("nan")]):
        with pytest.raises(ferrule.InvalidArgumentError, match="not a value of int32"):
            session.run(None, {"x": x})


def test_many_inputs_and_outputs():
    feed = {f"x{i}": np.float32([i]) for i in range(40)}
    names = [f"y{i}" for i in range(40)]
    session = open_session(make_model([node("Neg", [x], [y]) for x, y in zip(feed, names, strict=True)], feed, names))
    for _ in range(2):
        assert [y.item() for y in session.run(names[::-1], feed)] == list(range(-39, 1))


BAD_CALLS = {
    "missing": (None, {}, "'x'"),
    "misnamed": (None, {"xs": random(1, 4)}, "'xs'"),
    "mistyped": (None, {"x": np.zeros((1, 4))}, "'x'.*float32.*float64"),
    "misshapen": (None, {"x": random(1, 5)}, r"'x'.*4\].*\[1, 5\]"),
    "none": (None, {"x": None}, "'x'.*None"),
    "ragged": (None, {"x": [[1], [1, 2]]}, "'x'.*cannot be read as an array"),
    "dates": (None, {"x": np.zeros(4, "datetime64[s]")}, "'x'.*datetime64"),
    "number as name": (None, {0: random(1, 4)}, "0 cannot name"),
    "nul in name": (None, {"x\0": random(1, 4)}, "cannot name"),
    "list as feed": (None, [random(1, 4)], "a feed is a dict"),
    "unknown output": (["q"], {"x": random(1, 4)}, "'q'"),
    "bare output name": ("y", {"x": random(1, 4)}, "a list of names"),
}


@pytest.mark.parametrize("case", BAD_CALLS)
def test_a_bad_call_names_its_cause_and_leaves_the_session_usable(case):
    names, feed, message = BAD_CALLS[case]
    session = open_session(linear())
    for call in (session.run, lambda *arguments: session.submit(*arguments).result(), session.run):
        with pytest.raises(ferrule.InvalidArgumentError, match=message):
            call(names, feed)
        check_still_runs(session)


def test_no_references_leak(session):
    x, name = random(2, 4), "".join(["x"])
    containers = identity(helper.make_sequence_type_proto(FLOATS))
    strings = identity((object, None))

    def exercise():
        session.run(["y"], {name: x})
        session.run(None, {name: x[::-1]}, ferrule.RunOptions())
        session.verify({name: x})
        session.get_inputs()
        containers.run(None, {name: [x, x]})
        strings.run(None, {name: ["one", "two"]})
        for names, feed, _ in BAD_CALLS.values():
            with pytest.raises(ferrule.Error):
                session.run(names, {name: x, "extra": x} | feed if isinstance(feed, dict) else feed)

    def counts():
        gc.collect()
        sys._clear_type_cache()  # which holds the names of attributes that were looked up
        return np.array([sys.getallocatedblocks(), *map(sys.getrefcount, (x, name, x.dtype, session, None))])

    for _ in range(20):
        exercise()
    before = counts()
    for _ in range(200):
        exercise()
    assert np.abs(counts() - before).max() < 100


def test_sessions_and_inputs_are_freed_without_the_collector():
    session, x = open_session(linear()), random(2, 4)
    session.run(None, {"x": x})
    references = weakref.ref(session), weakref.ref(x)
    del session, x
    assert [reference() for reference in references] == [None, None]


# ---- The rest of a session ----


def test_trace_and_verify(session):
    steps = session.trace({"x": random(2, 4)})
    assert sum(step["flops"] for step in steps) >= 2 * 2 * 4 * 3
    assert {"segment", "backend", "name", "kind", "start_ns", "duration_ns"} <= set(steps[0])
    assert session.verify({"x": random(2, 4)})["first_difference"] is None


def test_build_profiles_save_and_trim(tmp_path):
    session, calls = open_session(linear(), compile_mode="frozen"), []
    session.build(({"x": random(n, 4)} for n in (1, 2, 6)), "optimal", progress=lambda *call: calls.append(call[:2]))
    assert calls[-1] == (3, 3)
    other = open_session(linear(), compile_mode="frozen")
    other.set_profiles(session.profiles())
    assert other.profiles() == session.profiles()
    session.save(tmp_path / "linear.ferrule")
    loaded = ferrule.InferenceSession(tmp_path / "linear.ferrule", threads=1)
    check_still_runs(loaded)
    loaded.wait()
    session.trim()
    assert session.stats()["evictions"] > 0
    with pytest.raises(ferrule.InvalidArgumentError, match="optimal"):
        session.build(strategy="best")


def test_an_error_in_the_progress_callback_is_raised():
    session = open_session(linear(), compile_mode="frozen")
    session.set_profiles({"inputs": {"x": {"min": (1, 4), "opt": np.array([2, 4]), "max": [8, 4]}}})
    with pytest.raises(ZeroDivisionError):
        session.build(progress=lambda *_: 1 / 0)
    check_still_runs(session)


def test_single_operators():
    x = random(3, 5)
    softmax = ferrule.Operator("Softmax", {"axis": 0}, compile_mode="strict")
    for _ in range(2):
        assert_close(softmax(x), np.exp(x) / np.exp(x).sum(0))
    assert (softmax.session(x).stats()["compiles"], softmax.session(x).stats()["hits"]) == (1, 1)
    assert softmax(x.astype(np.float64)).dtype == np.float64
    assert_close(ferrule.Operator("Clip")(x, None, np.float32(0)), np.minimum(x, 0))
    assert_close(ferrule.Operator("LeakyRelu", {"alpha": 2.0})(x), np.where(x < 0, 2 * x, x))
    assert_close(ferrule.Operator("Split", {"num_outputs": 3}, outputs=3)(x), np.split(x, 3))
    with pytest.raises(ferrule.Error, match="Sofmax"):
        ferrule.Operator("Sofmax")(x)


def test_the_onnx_backend_interface():
    x = random(2, 4)
    prepared = ferrule.backend.prepare(linear(), backends=["reference"])
    assert prepared.session.report()["segments"][0]["backend"] == "reference"
    for inputs in (x, [x], {"x": x}):
        assert_close(list(prepared.run(inputs)), run_onnxruntime(linear(), {"x": x}))
    assert_close(ferrule.backend.run_model(linear(), [x])["y"], x @ WEIGHT)
    assert_close(ferrule.backend.run_node(node("Sub", "a b", "c"), [x, x[0]])[0], x - x[0])
    assert ferrule.backend.supports_device("CPU") and not ferrule.backend.supports_device("CUDA")


def test_log_lines_reach_logging(caplog):
    model = linear()
    model.ir_version = 99
    open_session(model)
    assert [(record.name, record.levelname) for record in caplog.records] == [("ferrule", "WARNING")]
    assert "99" in caplog.text
    with caplog.at_level(logging.DEBUG, "ferrule"):
        check_still_runs(open_session(linear()))
    assert any(record.levelno < logging.WARNING for record in caplog.records)
