"""Choices of precision in reports, pages and `verify`."""

import numpy as np
import pytest
from choices_support import CHOICES, WEIGHTS, WIDTH, feed, forced, lowered, two_layers
from support import make_model, node, open_session, random, run_cli


def test_the_report_says_what_was_chosen_and_what_is_used():
    session = open_session(two_layers())
    assert session.report()["precision"] is None
    assert "Precision" not in session.summary()
    session.set_choices(CHOICES)
    assert session.report()["precision"]["layers"][0]["used"] == []
    session.report(dry_run=True)
    layers = [
        {"name": "first", "op": "MatMul", "precision": "f16", "chosen": True, "used": ["f16"]},
        {"name": "second", "op": "MatMul", "precision": "f32", "chosen": True, "used": ["f32"]},
    ]
    assert session.report()["precision"] == {
        "option": "f32",
        "outcome": CHOICES["outcome"],
        "calibrated_values": 1,
        "layers": layers,
    }
    summary = session.summary()
    assert "at most 0.01. On 24 samples it was 0.004, at 1.75 times" in summary
    assert "f16   1 layer, computed in f16\n        'first'\n" in summary


def test_the_report_shows_a_layer_that_the_option_did_not_lower():
    x = {"x": random(2, 3)}
    session = open_session(make_model([node("MatMul", "x w", "y")], x, "y", {"w": random(3, 2)}), precision="f16")
    assert lowered(session, x) == {}
    assert "f16   1 layer, computed in f32" in session.summary()


def test_explain_shows_them_and_names_stay_text(tmp_path):
    name = "<script>\x1b[2J'"
    session = open_session(two_layers((name, "second")))
    session.set_choices(CHOICES | {"layers": {name: forced("f16")}})
    session.save(tmp_path / "model.ferrule")
    text = run_cli("explain", tmp_path / "model.ferrule", "--dry-run").stdout
    assert "computed in f16" in text
    run_cli("explain", tmp_path / "model.ferrule", "--dry-run", "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "The budget is 0.01. On 24 samples the error was 0.004, at 1.75 times" in page
    assert "<td>MatMul<td>f16<td>f16" in page
    assert "<script" not in page
    assert "\x1b" not in page + text


def test_verify_allows_for_the_lowest_precision():
    session = open_session(two_layers())
    assert session.verify(feed(), None)["tolerance"] == 1e-4
    session.set_choices({"layers": {"first": forced("int8")}})
    assert session.verify(feed(), None)["first_difference"] is None
    assert session.verify(feed(), 1e-6)["first_difference"] == "segment_0"
    session.set_choices({"layers": {"first": forced("int8")}, "outcome": CHOICES["outcome"] | {"max_error": 1e-4}})
    verdict = session.verify(feed(), None)
    assert (verdict["tolerance"], verdict["first_difference"]) == (pytest.approx(1e-3), "segment_0")


@pytest.mark.parametrize("rough_rows", [256, 16, 1])
def test_verify_weighs_a_few_rough_rows_less_in_a_lower_precision(rough_rows):
    """The second term is the difference of two equal products, of which one is rounded."""
    nodes = [node("MatMul", "z u", "a", name="rough"), node("MatMul", "z u", "b"), node("Sub", "a b", "d")]
    given = {"x": np.sign(random(256, WIDTH)), "z": random(256, WIDTH) * (np.arange(256) < rough_rows)[:, None]}
    session = open_session(make_model([*nodes, node("Add", "x d", "y")], given, "y", {"u": WEIGHTS["u"]}))
    session.set_choices({"layers": {"rough": forced("int8")}})
    difference = session.run(None, given)[0] - given["x"]
    expected = max(np.linalg.norm(difference) / np.linalg.norm(given["x"]), np.abs(difference).max() / 10)
    assert session.verify(given, None)["segments"][0]["error"] == pytest.approx(expected, 1e-3)
