"""What backend.h gives a loaded plug-in, on the mock in tests/plugin. test_plugin.c covers lent streams."""

import ctypes
import gc

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import BUILD, make_graph, make_model, node, open_session, random

import ferrule

F32 = np.float32
PLUGIN = BUILD / "libmock_plugin.so"
VECTOR = (F32, ["n"])


class Counters(ctypes.Structure):
    NAMES = "host_waits stream_waits uploads downloads kernels most_ahead fills typed allocations live failing_kernels"
    _fields_ = [(name, ctypes.c_int) for name in NAMES.split()]


@pytest.fixture(autouse=True)
def counters():
    state = Counters.in_dll(ctypes.CDLL(PLUGIN), "mock_state")
    ctypes.memset(ctypes.addressof(state), 0, ctypes.sizeof(state))
    yield state
    gc.collect()
    assert state.live == 0


def on_mock(model, device="mock", **options):
    return open_session(model, plugins=[PLUGIN], device=device, min_segment_size=1, **options)


def devices_of(session):
    return [segment["device"] for segment in session.report()["segments"]]


# ---- Device memory and streams ----


def loop_model():
    """y = x + trips * step."""
    body = make_graph(
        [node("Add", "state step", "next")],
        {"trip": (np.int64, []), "more": (bool, []), "state": VECTOR},
        {"more": (bool, []), "next": VECTOR},
    )
    loop = node("Loop", ["trips", "", "start"], "y", body=body)
    nodes = [node("Neg", "x", "minus"), node("Neg", "minus", "start"), node("Neg", "s", "step"), loop]
    return make_model(nodes, {"x": VECTOR, "s": VECTOR, "trips": (np.int64, [])}, {"y": VECTOR})


def loop_feed(trips):
    return {"x": F32([1, 2, 3]), "s": F32([-1, -2, 4]), "trips": np.array(trips)}


@pytest.mark.parametrize(("driver", "ahead"), [("pooled", range(6, 10)), ("no_events", [3])])
def test_segments_are_queued_without_waiting_for_the_device(counters, driver, ahead):
    (y,) = on_mock(loop_model(), mock={"driver": driver}).run(None, loop_feed(6))
    assert y.tolist() == [7, 14, -21]
    assert (counters.uploads, counters.downloads, counters.kernels) == (2, 1, 9)
    assert counters.most_ahead in ahead


def test_a_long_loop_does_not_pile_up_tensors(counters):
    assert on_mock(loop_model()).run(None, loop_feed(1000))[0].tolist() == [1001, 2002, -3997]
    assert counters.allocations < 20


def test_a_failure_in_a_queued_segment_fails_its_run_alone(counters):
    session = on_mock(loop_model())
    counters.failing_kernels = 1
    with pytest.raises(ferrule.Error, match="a kernel crashed"):
        session.run(None, loop_feed(3))
    assert session.run(None, loop_feed(3))[0].tolist() == [4, 8, -9]


def test_another_backend_waits_for_a_queued_result():
    nodes = [node("Neg", "x", "a"), node("Abs", "a", "b"), node("Add", "a b", "y")]
    session, x = on_mock(make_model(nodes, {"x": VECTOR}, "y a")), random(9)
    y, a = session.run(None, {"x": x}, output_device={"a": "mock"})
    assert devices_of(session) == ["mock", "cpu", "mock"]
    del session
    np.testing.assert_array_equal([y, a.numpy()], [np.abs(x) - x, -x])


def test_many_runs_at_once():
    session = on_mock(loop_model())
    futures = [session.submit(None, loop_feed(trips)) for trips in range(40)]
    assert [future.result(60)[0][0] for future in futures] == list(range(1, 41))


def test_weights_are_prepared_and_uploaded_once_for_all_engines(counters, tmp_path):
    w = random(2000)
    model = make_model([node("Sub", "x w", "y")], {"x": (F32, None)}, "y", {"w": w})
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    for opening in (1, 2):
        session = on_mock(tmp_path / "model.onnx", cache_dir=tmp_path / "cache")
        for x in (random(2000), random(1, 2000)):
            np.testing.assert_array_equal(session.run(None, {"x": x})[0], x - w)
        session.wait()
        del session
        assert counters.uploads == 4 * opening  # two inputs, and the weight in two forms
    assert counters.fills == 1


def test_a_plug_ins_steps_are_traced():
    nodes = [node("Neg", "x", "a", name="first"), node("Add", "a x", "y", name="second")]
    steps = on_mock(make_model(nodes, {"x": VECTOR}, "y")).trace({"x": random(5)})
    assert [(step["backend"], step["name"], step["kind"], step["flops"]) for step in steps] == [
        ("mock", name, "mock kernel", 5) for name in ("first", "second")
    ]


# ---- Custom operators ----


def custom(op, inputs, outputs):
    return node(op, inputs, outputs, domain="test")


@pytest.mark.parametrize("compile_mode", ["strict", "background"])
def test_types_and_shapes_flow_past_a_custom_operator(compile_mode):
    nodes = [custom("Repeat", "x times", "repeated"), node("Abs", "repeated", "y")]
    session = on_mock(make_model(nodes, {"x": VECTOR, "times": (np.int64, [])}, "y"), compile_mode=compile_mode)
    assert devices_of(session) == ["mock", "cpu"]
    for length, times in [(3, 2), (3, 4), (5, 2), (5, 0)]:
        (y,) = session.run(None, {"x": random(length), "times": np.array(times)})
        np.testing.assert_array_equal(y, np.abs(np.tile(random(length), times)), strict=True)


def test_a_custom_operator_may_decide_a_shape():
    nodes = [custom("Count", "x", "count"), custom("Repeat", "x count", "r"), node("Reshape", "x count", "flat")]
    session = on_mock(make_model(nodes, {"x": (F32, ["a", "b"])}, "count r flat"))
    for x in (random(2, 3), random(1, 4)):
        expected = [np.array([x.size]), np.tile(x.ravel(), x.size), x.ravel()]
        for got, wanted in zip(session.run(None, {"x": x}), expected, strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)


def test_a_custom_operator_is_neither_folded_nor_merged(counters):
    nodes = [custom("Repeat", "w times", "a"), custom("Repeat", "w times", "b"), node("Add", "a b", "y")]
    session = on_mock(make_model(nodes, {}, "y", {"w": F32([1, 2]), "times": np.array(2)}))
    assert session.run(None, {})[0].tolist() == [2, 4, 2, 4]
    assert counters.kernels == 3


def test_a_custom_operator_in_a_body():
    branches = {
        "then_branch": make_graph([custom("Repeat", "x times", "a")], {}, "a"),
        "else_branch": make_graph([node("Abs", "x", "b")], {}, "b"),
    }
    inputs = {"x": VECTOR, "yes": (bool, [])}
    model = make_model([node("If", "yes", "y", **branches)], inputs, "y", {"times": np.array(2)}, opsets={"test": 1})
    assert on_mock(model).run(None, {"x": F32([-1, 3]), "yes": np.array(True)})[0].tolist() == [-1, 3, -1, 3]


@pytest.mark.parametrize(
    ("inputs", "times", "message"),
    [
        ("x", np.array(2), "it has 1 inputs, but needs at least 2"),
        ("x times x", np.array(2), "takes at most 2"),
        ("x times", F32(2), "`times` must be int64"),
        ("x times", np.array([2, 2]), "`times` is no scalar"),
        ("x times", np.array(-2), "negative size -6"),
    ],
)
def test_a_custom_operators_errors_name_the_node(inputs, times, message):
    model = make_model([custom("Repeat", inputs, "y")], {"x": VECTOR}, "y", {"times": times})
    with pytest.raises(ferrule.Error, match=rf"\(Repeat\).*{message}"):
        on_mock(model).run(None, {"x": random(3)})


def test_a_custom_operator_that_its_backend_refuses_goes_nowhere():
    model = make_model([custom("Count", "x", "y")], {"x": (np.int32, [3])}, "y")
    with pytest.raises(ferrule.UnsupportedError, match=r"mock: its input is int32.*reference: it is a custom operator"):
        on_mock(model, backends=["cpu"])


# ---- Reading a segment ----


def inspected(caplog, model):
    on_mock(model, "inspector", require_full=True, cache_dir="").run(None, {"x": random(2, 3)})
    return [message.split("inspector: ")[1] for message in caplog.messages if "inspector: " in message]


def test_producers_and_readers(caplog):
    nodes = [node("Softmax", "x", "a"), node("Mul", "a a", "b"), node("Sum", "b a w", "y")]
    model = make_model(nodes, {"x": (F32, [2, 3])}, "y", {"w": random(3)}, opset=12)
    assert inspected(caplog, model) == [
        "opset 12, flushes 0, disk 0",
        "Softmax(input) float32 -> Mul Mul Sum, redefined",
        "Mul(Softmax, Softmax) float32 -> Sum",
        "Sum(Mul, Softmax, weight) float32 -> output",
    ]


def test_attributes_of_every_kind(caplog):
    attributes = {
        "f": 1.5,
        "fs": [0.5, 2.0],
        "g": make_graph([node("Abs", "inner", "z")], {"inner": VECTOR}, {"z": VECTOR}, name="within"),
        "i": -7,
        "is": [1, 2, 3],
        "s": "two\nlines",
        "ss": ["a", "b"],
        "t": numpy_helper.from_array(np.int16([5, 6, 7])),
        "type": helper.make_sequence_type_proto(helper.make_tensor_type_proto(TensorProto.INT64, None)),
    }
    model = make_model([node("Odd", "x", "y", domain="test", **attributes)], {"x": (F32, None)}, {"y": (F32, None)})
    assert inspected(caplog, model)[1:] == [
        "Odd(input) float32 -> output",
        "f = 1.5",
        "fs = 0.5 2",
        "g = graph within",
        "Abs(input) float32 -> output",
        "i = -7",
        "is = 1 2 3",
        r"s = 'two\nlines'",
        "ss = 'a' 'b'",
        "t = 3 of 16 bits, first byte 5",
        "type = kind 1 of int64",
    ]


# ---- Flags, errors and interruption ----


def adding(**options):
    return on_mock(make_model([node("Add", "x z", "y")], {"x": VECTOR, "z": (F32, ["m"])}, "y"), "inspector", **options)


def test_shapes_are_checked_for_a_backend_that_asks():
    with pytest.raises(ferrule.InvalidArgumentError, match=r"\(Add\).*broadcast"):
        adding().run(None, {"x": random(2), "z": random(3)})


@pytest.mark.parametrize(("flushes", "expected"), [(False, F32(1e-40)), (True, 0)])
def test_subnormals_are_flushed_for_a_backend_that_asks(flushes, expected):
    assert adding(flush_subnormals=flushes).run(None, {"x": F32([1e-40]), "z": F32([0])})[0][0] == expected


def test_a_blocked_call_is_interrupted():
    with pytest.raises(ferrule.Error, match="run_seconds"):
        adding(run_seconds=0.05).run(None, {"x": random(0), "z": random(0)})


def test_a_formatted_error_is_escaped():
    model = make_model([node("Neg", "x", "y")], {"x": (F32, [])}, "y")
    with pytest.raises(ferrule.UnsupportedError, match=r"input 0: 1\\nelements"):
        on_mock(model, "inspector", require_full=True).run(None, {"x": np.array(2, F32)})
