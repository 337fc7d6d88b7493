"""Where `padding=zero` applies, and what `explain` says of padding."""

import html

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from plugin_host import open_hosted
from support import assert_close, make_model, node, open_session, run_cli, run_onnxruntime
from test_skipping_proof import DEAD, EVEN, SQUARE, TOKENS, attention, feed, findings

import ferrule.host

# ---- padding=zero reaches only what the user gets ----


def test_zeros_are_only_for_final_outputs():
    whole = attention(pools=False)
    zeroed = np.where(DEAD[..., None], 0, run_onnxruntime(whole, feed())[0])
    assert_close(open_session(whole, padding="zero").run(None, feed())[0], zeroed)
    assert_close(open_hosted(whole, padding="zero").run(None, feed())[0], zeroed)

    divided = attention(
        after=[node("MatMul", "y head", "h"), node("CumSum", "h along", "z")], weights={"along": 1}, pools=False
    )
    for opener in open_session, open_hosted:
        assert_close(
            opener(divided, padding="zero", exclude_ops="CumSum").run(None, feed()), run_onnxruntime(divided, feed())
        )
    assert not findings(open_session(divided, exclude_ops="CumSum"), "advice")


@pytest.mark.parametrize("host_reads_on", [False, True])
def test_zeros_are_only_for_a_hosts_last_group(host_reads_on):
    model, graph = attention(pools=False), ferrule.host.Graph({"": 23})
    given = feed() | {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    for name, array in given.items():
        dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        graph.add_value(name, dtype, array.shape) if name in feed() else graph.add_weight(
            name, dtype, array.shape, array
        )
    for name in "z", "result":
        graph.add_value(name, TensorProto.FLOAT)
    graph.add_node("encoder", list(given), ["z"], list(model.graph.node))
    if host_reads_on:
        graph.add_node("head", ["z"], ["result"], reason="it is the host's own")
    graph.add_output("result" if host_reads_on else "z")
    (z,) = graph.open(graph.partition()[0], padding="zero").run(None, feed())
    assert z[DEAD].all() if host_reads_on else not z[DEAD].any()


def test_a_bundle_keeps_the_option(tmp_path):
    open_session(attention(pools=False), padding="zero").save(path := tmp_path / "model.ferrule")
    assert not open_session(path).run(None, feed())[0][DEAD].any()
    assert open_session(path, padding="compute").run(None, feed())[0][DEAD].all()


# ---- What explain says ----


def test_advice_is_given_until_it_is_taken():
    model = attention(pools=False)
    assert "padding=zero" in open_session(model).summary()
    zeroing = open_session(model, padding="zero")
    assert "padding=zero" not in zeroing.summary() and findings(zeroing, "skipped")


def test_an_output_that_needs_no_padding_is_pointed_out():
    model = attention(queries="given")
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info("z"))
    assert [each["node"] for each in findings(open_session(model), "advice")] == [None, "out"]
    assert findings(open_session(model, outputs="out"), "skipped")


def test_nothing_is_said_of_a_model_without_masks():
    model = make_model([node("MatMul", "x w", "y")], {"x": TOKENS}, "y", {"w": EVEN})
    assert open_session(model).report()["skipping"] == []
    assert "Skipping" not in open_session(model).summary()
    assert open_session(attention(), backends=["reference"]).report()["skipping"] == []


def test_the_node_that_prevents_skipping_is_named_as_text(tmp_path):
    name = "<i>\n\x1b[2J%s"
    onnx.save(model := attention([SQUARE, node("Log", "s", "k", name=name)]), path := tmp_path / "model.onnx")
    session = open_session(model)
    (finding,) = findings(session, "prevented")
    assert (finding["node"], finding["op"]) == (name, "Log") and not findings(session, "skipped")
    assert r"prevented: '<i>\n\u001b[2J%s' (Log) may take the logarithm" in session.summary()
    run_cli("explain", path, "--html", page := tmp_path / "page.html")
    table = page.read_text().partition("<table id=skipping>")[2].partition("</table>")[0]
    assert "<i>" in html.unescape(table) and "<i>" not in table and "logarithm" in table
