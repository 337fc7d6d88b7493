"""Nodes that passes make keep their layer's choice, and values keep their calibration where it still holds."""

import re

import numpy as np
import pytest
from choices_support import calibration
from decoders import FORMS, decoder
from padded_models import WIDTH, Net
from random_encoders import Encoder
from random_graphs import random_graph
from random_rows import Rows
from support import make_model, node, open_session, random, require_backend, run_cli, value_info

PRODUCT = re.compile(r" = [\w.]*?\b(MatMul|Gemm|Conv|ConvTranspose|LSTM|GRU|RNN|Attention|PackedAttention)\(")


pytestmark = pytest.mark.usefixtures("in_own_folder")


def dump(session, stage):
    session.save("model.ferrule")
    return run_cli("explain", "model.ferrule", "--dump", stage).stdout


def products(session, stage="hoist_constants"):
    """The lines of the dump whose nodes multiply."""
    return [line for line in dump(session, stage).splitlines() if PRODUCT.search(line)]


def with_fixed_shapes(graph):
    model = graph.model()
    for info in model.graph.input:
        info.CopyFrom(value_info(info.name, graph.feed[info.name]))
    return model


def choose_everywhere(session, precision, calibrations=()):
    session.set_choices({"layers": dict.fromkeys(session.choices()["layers"], precision), "calibration": calibrations})


def assert_all_inherit(model, calibrations=()):
    session = open_session(model)
    choose_everywhere(session, "bf16", calibrations)
    lines = products(session)
    assert [line for line in lines if "[bf16]" not in line] == []
    return len(lines)


@pytest.mark.parametrize("make", [lambda seed: random_graph(seed, quantises=False), Rows])
def test_random_graphs(make):
    """Every value is calibrated, and the check after each pass refuses a calibration that does not fit its edge."""
    count = 0
    for seed in range(30):
        graph = make(seed)
        model = with_fixed_shapes(graph)
        if any("Quantize" in each.op_type or "Integer" in each.op_type for each in model.graph.node):
            continue
        needed = {each.name for each in model.graph.output}
        for each in reversed(model.graph.node):
            needed |= {*each.input} if needed & {*each.output} else set()
        known = {name: array for name, array in graph.values.items() if name in needed - {*graph.weights}}
        usable = [name for name, a in known.items() if a.dtype == np.float32 and a.ndim and a.size]
        count += assert_all_inherit(
            model, [calibration(name, np.nan_to_num(known[name], posinf=1, neginf=-1)) for name in usable]
        )
    assert count >= 10


def test_random_encoders():
    assert sum(assert_all_inherit(Encoder(seed).model(fixed_shapes=True)) for seed in range(25)) >= 100


@pytest.mark.parametrize("form", FORMS)
def test_decoders(form):
    assert assert_all_inherit(decoder(form).model)


def test_the_option_is_inherited_as_a_choice_is():
    net = Net()
    lines = products(open_session(net.model(net.mean(net.encoder())), precision="f16"))
    assert any("PackedAttention" in line for line in lines)
    assert all("[f16]" in line for line in lines)


@pytest.mark.parametrize("order", [("f16", "bf16"), ("bf16", "f16")])
@pytest.mark.parametrize("form", ["raised", "packed"])
def test_attention_takes_the_more_precise_of_its_matmuls(form, order):
    net = Net()
    model = decoder("plain").model if form == "raised" else net.model(net.mean(net.encoder()))
    session = open_session(model)
    weights = {each.name for each in model.graph.initializer}
    matmuls = [each for each in model.graph.node if each.op_type == "MatMul"]
    names = [
        name for name, each in zip(session.choices()["layers"], matmuls, strict=True) if not weights & {*each.input}
    ]
    session.set_choices({"layers": {name: order[index % 2] for index, name in enumerate(names)}})
    lines = [line for line in products(session) if "Attention(" in line]
    assert len(lines) == len(names) // 2 > 0
    assert all("[f16]" in line for line in lines)


def test_equal_nodes_merge_only_if_their_choices_are_equal():
    nodes = [node("MatMul", "x w", name, name=name) for name in "ab"] + [node("Sub", "a b", "y")]
    session = open_session(make_model(nodes, {"x": random(4, 8)}, "y", {"w": random(8, 8)}))
    for other, expected in [("bf16", ["a [bf16]"]), ("f32", ["a [bf16]", "b"])]:
        session.set_choices({"layers": {"a": "bf16", "b": other}})
        assert [line.split("# ")[1] for line in products(session, "partition")] == expected


def test_merged_siblings_take_the_most_precise_choice():
    require_backend("opencl")
    nodes = [node("MatMul", ["x", f"w{name}"], name, name=name) for name in "abc"]
    model = make_model(
        nodes, {"x": random(4, 64)}, "a b c", {f"w{name}": random(64, 64, seed=ord(name)) for name in "abc"}
    )
    session = open_session(model, device="opencl")
    session.set_choices({"layers": {"a": "int8", "b": "f16", "c": "bf16"}})
    (line,) = products(session, "merge_sibling_matmuls")
    assert "[f16]" in line


# ---- Calibration ----


@pytest.mark.parametrize("head", ["mean", "first token"])
def test_dense_layers_keep_their_calibration_on_packed_and_selected_rows(head):
    net = Net()
    x = net.encoder()
    model = net.model(net.mean(x) if head == "mean" else net.Gather(x, np.int64(0), axis=1))
    dense = [each for each in net.nodes if each.op_type == "MatMul" and each.input[1] in net.weights]
    widths = {each.input[0]: len(net.weights[each.input[1]]) for each in dense}
    session = open_session(model)
    choose_everywhere(session, "bf16", [calibration(name, random(5, width)) for name, width in widths.items()])
    assert {each["work"] for each in session.report()["skipping"]} >= {"padding" if head == "mean" else "unread rows"}
    lines = [line for line in products(session) if " MatMul(" in line and line.count("%") <= 3]
    assert len(lines) == len(dense)
    assert all("calibrated along axis -1" in line for line in lines)


def test_an_einsum_keeps_the_calibration_of_what_it_sums_over():
    for equation, keeps in [("bsk,kn->bsn", True), ("bks,kn->bsn", False)]:
        model = make_model(
            [node("Einsum", "x w", "y", equation=equation)], {"x": random(2, 8, 8)}, "y", {"w": random(8, 8)}
        )
        session = open_session(model)
        choose_everywhere(session, "bf16", [calibration("x", random(2, 8, 8))])
        (line,) = products(session)
        assert ("calibrated" in line) == keeps


def test_a_calibration_is_dropped_when_only_some_of_its_channels_are_computed():
    net = Net()
    net.feed = {"x": net.normal(3, 6, 4096)}
    h = net.Tanh("x")
    session = open_session(net.model(net.Erf(net.Slice(net.Sin(h), [0], [64], [2]))))
    session.set_choices({"calibration": [calibration(h, random(5, 4096))]})
    assert "calibrated" in dump(session, "specialise")
    (line,) = [line for line in dump(session, "skip_unread_rows").splitlines() if " Sin(" in line]
    assert "[3, 6, 64]" in line
    assert "calibrated" not in line


def test_a_calibration_with_other_channels_than_the_value_has_is_not_used():
    net = Net()
    session = open_session(net.model(net.linear("x")))
    session.set_choices({"calibration": [calibration("x", random(5, WIDTH + 1))]})
    assert "calibrated" not in dump(session, "specialise")


@pytest.mark.parametrize(("axis", "moves"), [(-1, True), (1, False)])
def test_a_calibration_follows_its_channels_through_sunk_transposes(axis, moves):
    net = Net()
    net.feed = {"x": net.normal(1, 6, 6, 6)}
    last = net.Relu(net.Transpose(net.Conv("x", net.normal(6, 6, 1, 1)), perm=[0, 2, 3, 1]))
    session = open_session(net.model(net.Conv(net.Transpose(last, perm=[0, 3, 1, 2]), net.normal(6, 6, 1, 1))))
    session.set_choices({"calibration": [calibration(last, net.feed["x"], axis)]})
    text = dump(session, "sink_transposes")
    assert "Transpose(" not in text
    assert ("calibrated along axis 1" in text) == moves
    assert "axis -1" not in text
