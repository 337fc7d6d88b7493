"""`ferrule explain --dump STAGE`."""

import re

import numpy as np
import onnx
import pytest
from support import ROOT, make_graph, make_model, node, random, run_cli

pytestmark = pytest.mark.usefixtures("in_own_folder")

X = (np.float32, ["batch", 4])


def dump(stage, *flags):
    return run_cli("explain", "model.onnx", "--backends=cpu", "--dump", stage, *flags).stdout


def operators(text):
    return re.findall(r" = ([\w.]+)\(", text)


def save_model_with_work_for_each_stage():
    def branch(op):
        return make_graph([node(op, "same", op)], {}, {op: X})

    nodes = [
        node("Identity", "x", "same"),
        node("Not", "no", "yes"),
        node("If", "yes", "chosen", then_branch=branch("Neg"), else_branch=branch("Abs")),
        node("Sigmoid", "chosen", "gate"),
        node("Sigmoid", "chosen", "gate_again"),
        node("Mul", "chosen gate", "swish"),
        node("FusedMatMul", "swish w", "projected", domain="com.microsoft"),
        node("Shape", "gate_again", "shape"),
        node("Reshape", "projected shape", "y"),
    ]
    onnx.save(make_model(nodes, {"x": X}, {"y": X}, {"no": np.array(False), "w": random(4, 4)}), "model.onnx")


def test_each_stage_shows_its_own_work():
    save_model_with_work_for_each_stage()
    expected = {
        "load": "Identity Not If Abs Neg Sigmoid Sigmoid Mul com.microsoft.FusedMatMul Shape Reshape",
        "expand": "Identity Not If Abs Neg Sigmoid Sigmoid Mul MatMul Shape Reshape",
        "remove_identities": "Not If Abs Neg Sigmoid Sigmoid Mul MatMul Shape Reshape",
        "fold_constants": "If Abs Neg Sigmoid Sigmoid Mul MatMul Shape Reshape",
        "inline_branches": "Neg Sigmoid Sigmoid Mul MatMul Shape Reshape",
        "merge_equal_nodes": "Neg Sigmoid Mul MatMul Shape Reshape",
        "widen_float16": "Neg Sigmoid Mul MatMul Shape Reshape",
        "fuse_activations": "Neg Sigmoid Swish MatMul Shape Reshape",
        "specialise": "Neg Swish MatMul Reshape",
    }
    assert {stage: " ".join(operators(dump(stage))) for stage in expected} == expected
    assert "float32[...] = MatMul" in dump("merge_equal_nodes")
    assert "float32[?, 4] = MatMul" in dump("estimate_shapes")
    assert "float32[1, 4] = MatMul" in dump("specialise")


def test_an_unknown_stage_lists_the_stages_and_the_manual_has_them():
    save_model_with_work_for_each_stage()
    message = run_cli("explain", "model.onnx", "--dump", "fold", expect=3).stderr
    assert "unknown stage 'fold'" in message
    stages = message.partition("in order, are")[2].split()
    assert stages[0] == "load" and "specialise" in stages and len(set(stages)) == len(stages)
    manual = (ROOT / "docs" / "pipeline.md").read_text()
    assert sorted(re.findall(r"^\| `(\w+)` \|", manual, re.MULTILINE)) == sorted(stages)
    for stage in stages:
        assert "MatMul(" in dump(stage)
    assert "--json" in run_cli("explain", "model.onnx", "--dump", "load", "--json", expect=2).stderr


def test_segments_are_shown_with_their_devices_and_only_their_backends_rewrites():
    nodes = [node("Sigmoid", "x", "gate", name="gate"), node("Mul", "x gate", "y", name="swish")]
    nodes += [node("Sigmoid", "y", "late_gate", name="late_gate"), node("Mul", "y late_gate", "z", name="late_swish")]
    onnx.save(make_model(nodes, {"x": X}, {"z": X}), "model.onnx")
    first, second = dump("specialise", "--placement", "late*=reference").split("\n\n")
    assert first.startswith("# segment_0 on cpu\ngraph(%0: float32[1, 4]) {  # x\n")
    assert second.startswith("# segment_1 on reference\ngraph(%0: float32[?, 4]) {  # y\n")
    assert (operators(first), operators(second)) == (["Swish"], ["Sigmoid", "Mul"])


def test_a_segment_that_no_nominal_shape_fits_is_shown_unspecialised():
    model = make_model([node("Reshape", "x shape", "y")], {"x": X}, "y", {"shape": np.array([-1, 7])})
    onnx.save(model, "model.onnx")
    text = dump("specialise")
    assert "# not specialised" in text and "graph(%0: float32[?, 4])" in text


def test_constants_and_strings_are_shown_as_they_are():
    nodes = [node("Max", "x largest", "y"), node("StringSplit", "text", "parts counts", delimiter="a\n" + "é" * 30)]
    inputs = {"x": (np.uint64, [1]), "text": (object, [1])}
    onnx.save(make_model(nodes, inputs, ["y", "parts"], {"largest": np.uint64([2**64 - 1])}), "model.onnx")
    text = dump("load")
    assert f"uint64[1]{{{2**64 - 1}}}" in text
    assert 'delimiter="a\\n' + "é" * 19 + '..."' in text
