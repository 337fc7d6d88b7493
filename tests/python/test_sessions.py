"""What a session takes and gives, and what it says about itself."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from support import ROOT, assert_close, make_graph, make_model, node, open_session, random, require_backend, run_cli

import ferrule

F32 = np.float32


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"image": random(2, 4)}, r"missing input 'mask' \(bool \[N\]\); got 'image'"),
        ({"imagee": random(2, 4)}, r"no input 'imagee' \(did you mean 'image'\?\); its inputs are 'image', 'mask'"),
        (
            {"image": np.zeros((2, 4), np.int8)},
            r"'image' has the wrong type: expected float32 \[N, 4\], got int8 \[2, 4\]",
        ),
        ({"image": random(2, 5)}, r"'image' has the wrong shape: expected float32 \[N, 4\], got float32 \[2, 5\]"),
        ({"image": random(4)}, r"'image' has the wrong shape: expected float32 \[N, 4\], got float32 \[4\]"),
    ],
)
def test_a_wrong_input_is_named_with_what_was_expected(feed, message):
    nodes = [node("Neg", "image", "y"), node("Not", "mask", "z")]
    session = open_session(make_model(nodes, {"image": (F32, ["N", 4]), "mask": (bool, ["N"])}, "y z"))
    with pytest.raises(ferrule.Error, match=message):
        session.run(None, feed)
    assert_close(session.run(["y"], {"image": random(3, 4), "mask": np.ones(6, bool)}), [-random(3, 4)])


def test_an_optional_input_may_be_left_out():
    optional = helper.make_optional_type_proto(helper.make_tensor_type_proto(TensorProto.FLOAT, [2]))
    session = open_session(make_model([node("OptionalHasElement", "x", "y")], {"x": optional}, "y"))
    assert [bool(session.run(None, feed)[0]) for feed in ({}, {"x": random(2)}, {"x": None})] == [False, True, False]


def test_every_set_of_fed_defaults_gets_its_own_values():
    weights = {name: random(3, seed=seed) for seed, name in enumerate("abcde")}
    inputs = dict.fromkeys(["x", *weights, "unread"], (F32, [3]))
    session = open_session(
        make_model([node("Sum", ["x", *weights], "y")], inputs, "y", weights | {"unread": random(3)})
    )
    assert len(session.report()["segments"]) == 1
    for subset in [*range(32), *range(32)]:
        fed = {name: random(3, seed=10 + subset) for bit, name in enumerate(weights) if subset >> bit & 1}
        expected = sum((weights | fed).values()) + random(3, seed=99)
        assert_close(session.run(None, {"x": random(3, seed=99), "unread": random(3)} | fed), [expected])
    assert len(session.report()["segments"]) <= 10


def test_operators_that_nothing_can_run_come_in_one_message():
    branch = make_graph([node("Deep", "b", "t", domain="com.example", name="inner")], {}, {"t": (F32, None)})
    nodes = [
        node("Odd", "x", "a", domain="com.example", name="first"),
        node("Odd", "a", "b", domain="com.example", name="second"),
        node("If", "c", "y", then_branch=branch, else_branch=branch),
    ]
    model = make_model(nodes, {"x": (F32, [2]), "c": (bool, [])}, {"y": (F32, None)}, opsets={"com.example": 3})
    with pytest.raises(ferrule.UnsupportedError) as error:
        open_session(model, backends=["cpu"])
    assert "Odd (domain com.example, version 3) in nodes 'first', 'second'" in str(error.value)
    assert "Deep (domain com.example, version 3) in node" in str(error.value)
    assert "onnxruntime" in str(error.value)


def sandwich(size):
    nodes = [node("Neg", "x", "a"), node("MatMul", "a w", "b", name="product"), node("Abs", "b", "y")]
    return make_model(nodes, {"x": (F32, [size, size])}, "y", {"w": random(size, size)})


@pytest.mark.parametrize(("size", "backends"), [(4, ["reference"]), (128, ["reference", "cpu", "reference"])])
def test_a_lone_node_is_offloaded_only_if_it_is_heavy(size, backends):
    report = open_session(sandwich(size), exclude_ops=["Neg", "Abs"], min_segment_size=3).report()
    assert [each["backend"] for each in report["segments"]] == backends


def test_the_report_gives_shares_and_reasons():
    session = open_session(sandwich(128), exclude_ops=["Abs"])
    report = session.report()
    first = report["segments"][0]
    assert first["operators"] == {"Neg": 1, "MatMul": 1}
    assert first["inputs"] == [{"name": "x", "type": "float32", "shape": [128, 128], "keyed": False}]
    assert (report["node_count"], report["converted_nodes"], report["engines"]) == (3, 2, 0)
    assert report["flop_share"] == pytest.approx(257 / 258)
    assert [(each["op"], each["backend"], each["reason"]) for each in report["refusals"]] == [
        ("Abs", "cpu", "exclude_ops names it")
    ]
    assert "2 segments, 0 engines built. Converted: 2 of 3 nodes (66.7%), 99.6% of the arithmetic." in session.summary()
    session.run(None, {"x": random(128, 128)})
    assert "2 segments, 2 engines built. Converted: 2 of 3 nodes (66.7%)" in session.summary()


def test_a_summary_cannot_move_the_cursor():
    model = make_model([node("Neg", ["x\x1b[2J"], "y", name="a\rb")], {"x\x1b[2J": (F32, [1])}, "y")
    summary = open_session(model, exclude_ops=["Neg"]).summary()
    assert r"x\u001b[2J" in summary
    assert r"'a\rb'" in summary


def composite():
    nodes = [node("Neg", "x", "a"), node("MeanVarianceNormalization", "a", "y", name="norm", axes=[1])]
    return make_model(nodes, {"x": (F32, [2, 8])}, "y")


@pytest.mark.parametrize(
    "option", [{"exclude_ops": ["MeanVarianceNormalization"]}, {"placement": {"norm": "reference"}}]
)
def test_options_follow_an_operator_into_its_expansion(option):
    segments = open_session(composite(), **option).report()["segments"]
    assert [(each["backend"], "Neg" in each["operators"]) for each in segments] == [("cpu", True), ("reference", False)]


def test_a_vendor_gets_a_composite_whole_and_the_stand_in_expands_it():
    require_backend("onnxruntime")
    nodes = [node("BiasGelu", "x b", "y", domain="com.microsoft")]
    model = make_model(nodes, {"x": (F32, ["N", 8])}, {"y": (F32, None)}, {"b": random(8)})
    strict = open_session(model, backends=["onnxruntime", "cpu"])
    frozen = open_session(model, backends=["onnxruntime", "cpu"], compile_mode="frozen", cache_dir="")
    assert strict.report()["segments"][0]["operators"] == {"BiasGelu": 1}
    assert_close(frozen.run(None, {"x": random(3, 8)}), strict.run(None, {"x": random(3, 8)}))
    assert (frozen.stats()["stand_in_runs"], strict.stats()["stand_in_runs"]) == (1, 0)


def test_the_manuals_table_of_operators_is_the_generated_one():
    command = ["ops", "--markdown", "--backends", "cpu,reference"]
    page = (ROOT / "docs" / "operators.md").read_text()
    assert page[page.index("\n| Operator") + 1 :] == run_cli(*command).stdout, "run scripts/update-operator-table"


@pytest.mark.parametrize("name", ["cpu.threads", "reference.exact"])
def test_a_setting_for_a_backend_that_has_none_is_refused(name):
    model = make_model([node("Relu", "x", "y")], {"x": (np.float32, [2])}, "y")
    with pytest.raises(ferrule.InvalidArgumentError, match="no settings of its own"):
        ferrule.InferenceSession(model, **{name: "1"})
