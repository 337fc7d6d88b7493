"""What the tool shows of a model that cannot run."""

import json
import os

import numpy as np
import onnx
import pytest
from support import make_model, node, open_session, random, run_cli

import ferrule

F32 = np.float32
NODES = [node("MatMul", "x w", "p"), node("Warble", "p", "q", domain="org.example", name="odd"), node("Relu", "q", "y")]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def model_of(nodes):
    return make_model(nodes, {"x": (F32, ["batch", 64])}, "y", {"w": random(64, 32), "b": random(32)})


def save_unknown_operator():
    onnx.save(model_of(NODES), "model.onnx")
    return "Warble"


def save_without_its_data():
    model = model_of([node("MatMul", "x w", "p"), node("Add", "p b", "y")])
    onnx.save(model, "model.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    os.remove("weights.bin")
    return "weights.bin"


def save_wrong_types():
    nodes = [node("MatMul", "x w", "p"), node("Cast", "p", "q", to=7), node("Add", "q b", "y", name="mixed")]
    onnx.save(model_of(nodes), "model.onnx")
    return "mixed"


@pytest.mark.parametrize("save", [save_unknown_operator, save_without_its_data, save_wrong_types])
def test_inspect_shows_it_and_says_why(save):
    cause = save()
    facts = json.loads(run_cli("inspect", "model.onnx", "--json").stdout)
    assert [(port["name"], port["shape"]) for port in facts["inputs"]] == [("x", ["batch", 64])]
    assert facts["operators"]["MatMul"] == 1
    assert facts["weight_bytes"] >= 64 * 32 * 4
    assert cause in facts["cannot_run"]
    shown, reason = run_cli("inspect", "model.onnx").stdout.split("It cannot run")
    assert "[batch, 64]" in shown
    assert cause in reason


def test_explain_shows_it_and_then_fails():
    save_unknown_operator()
    result = run_cli("explain", "model.onnx", "--dry-run", expect=5)
    assert "segment_0 on cpu" in result.stdout
    assert "segment_1 on none" in result.stdout
    assert "no backend can run 1 of the model's operators" in result.stderr
    report = json.loads(run_cli("explain", "model.onnx", "--json", expect=5).stdout)
    assert [each["nodes"] for each in report["segments"] if each["backend"] == "none"] == [["odd"]]
    run_cli("explain", "model.onnx", "--html", "page.html", expect=5)
    with open("page.html") as page:
        assert "Warble" in page.read()
    assert "Warble" in run_cli("explain", "model.onnx", "--dump", "load", expect=5).stdout


def test_a_run_that_needs_an_unsupported_node_fails():
    session = open_session(model_of(NODES), allow_unsupported=True)
    with pytest.raises(ferrule.UnsupportedError, match=r"odd.*no backend can run it"):
        session.run(None, {"x": random(2, 64)})


def test_explain_shows_what_stands_in_the_way_of_require_full():
    save_unknown_operator()
    assert "segment_1 on none" in run_cli("explain", "model.onnx", "--require-full", expect=5).stdout
