"""An attribute, input or output that Ferrule does not know sends its node to the fallback, or is refused by name."""

import collections
import functools

import numpy as np
import onnx
import pytest
from support import assert_close, make_graph, make_model, node, open_session, random, require_backend, run_onnxruntime

import ferrule

MICROSOFT = "com.microsoft"
UNBOUNDED = 2**31 - 1
X = random(2, 3, 4, 4)


@functools.cache
def published_schemas():
    """ONNX's schemas for each domain and name, oldest first, and ONNX Runtime's for the operators that ONNX lacks."""
    from onnxruntime.capi._pybind_state import get_all_operator_schema

    standard, contributed = collections.defaultdict(list), collections.defaultdict(list)
    for table, schemas in (
        (standard, onnx.defs.get_all_schemas_with_history()),
        (contributed, get_all_operator_schema()),
    ):
        for schema in sorted(schemas, key=lambda schema: schema.since_version):
            table[schema.domain, schema.name].append(schema)
    # Exporters write this one under either domain.
    contributed[MICROSOFT, "SimplifiedLayerNormalization"] = contributed["", "SimplifiedLayerNormalization"]
    return dict(contributed | standard)


def known_versions():
    """Yields each operator's row in Ferrule's list with each of its published versions."""
    for row in ferrule.operators(backends=["reference"]):
        for schema in published_schemas()[row["domain"], row["op"]]:
            if schema.since_version >= row["min_opset"]:
                yield row, schema


def refusal(row, schema, inputs, outputs, **attributes):
    """The error for a node with untyped inputs. Its form is checked before anything else about it."""
    names = [f"in{i}" for i in range(inputs)], [f"out{i}" for i in range(outputs)]
    nodes = [node(row["op"], *names, domain=row["domain"], **attributes)]
    opsets = {row["domain"]: schema.since_version}
    model = make_model(nodes, dict.fromkeys(names[0], X), names[1], opsets=opsets)
    with pytest.raises(ferrule.UnsupportedError) as caught:
        open_session(model, backends=["cpu"])
    return str(caught.value)


def has_bodies(schema):
    return any(attribute.type.name == "GRAPH" for attribute in schema.attributes.values())


def test_known_attributes_are_those_of_the_published_schemas():
    differences, count = [], 0
    for row, schema in known_versions():
        ours = [each["attributes"] for each in row["schemas"] if each["min_opset"] <= schema.since_version]
        theirs = {name: each.type.name.lower() for name, each in schema.attributes.items() if name != "consumed_inputs"}
        count += len(theirs)
        if (ours[-1] if ours else {}) != theirs:
            differences.append((row["domain"], row["op"], schema.since_version, ours[-1:], theirs))
    assert not differences
    assert count > 900


def test_every_version_of_every_operator_refuses_what_it_does_not_have():
    for row, schema in known_versions():
        if has_bodies(schema):
            continue
        inputs, outputs = schema.min_input, max(schema.min_output, 1)
        assert "attribute 'flavour'" in refusal(row, schema, inputs, outputs, flavour=1)
        if schema.max_input < UNBOUNDED:
            assert "does not know its input" in refusal(row, schema, schema.max_input + 1, outputs), row["op"]
        if schema.max_output < UNBOUNDED:
            assert "does not know its output" in refusal(row, schema, inputs, schema.max_output + 1), row["op"]


UNKNOWN_FORMS = {
    "unknown": (node("Relu", "x", "y", slope=0.5), 21, "attribute 'slope'"),
    "of a later version": (node("SpaceToDepth", "x", "y", blocksize=2, mode="CRD"), 21, "attribute 'mode'"),
    "of an earlier version": (node("ReduceMean", "x", "y", axes=[1]), 18, "attribute 'axes'"),
    "of another type": (node("LeakyRelu", "x", "y", alpha=2), 21, "attribute 'alpha' has the type int"),
    "an input of a later version": (node("Clip", "x x", "y"), 10, r"input 1 \('x'\)"),
    "on a node that would be removed": (node("Identity", "x", "y", negate=1), 21, "attribute 'negate'"),
    "on a node that would be folded": (node("Neg", "w", "y", twice=1), 21, "attribute 'twice'"),
    "on a node that would be expanded": (
        node("FastGelu", "x", "y", domain=MICROSOFT, gain=2.0),
        21,
        "attribute 'gain'",
    ),
    "dropout's old training mode": (node("Dropout", "x", "y", is_test=0), 6, "'is_test' is 0"),
    "batch norm's old training mode": (node("BatchNormalization", "x w w w w", "y", is_test=0), 6, "'is_test' is 0"),
    "in a newer opset": (node("Softmax", "x", "y", temperature=2.0), onnx.defs.onnx_opset_version() + 1, "temperature"),
}


@pytest.mark.parametrize("backend", ["reference", "cpu", "openvino", "opencl"])
@pytest.mark.parametrize("case", UNKNOWN_FORMS)
def test_no_backend_passes_over_an_unknown_form(case, backend):
    require_backend(backend)
    unknown, opset, message = UNKNOWN_FORMS[case]
    with pytest.raises(ferrule.UnsupportedError, match=message):
        open_session(make_model([unknown], {"x": X}, "y", {"w": X}, opset), backends=[backend], min_segment_size=1)


def test_the_refusal_names_the_attribute_when_the_fallback_refuses_too():
    require_backend("onnxruntime")
    model = make_model([node("Relu", "x", "y", name="long" * 100, slope=0.5)], {"x": X}, "y")
    for options in {}, {"backends": ["onnxruntime"]}:
        with pytest.raises(ferrule.UnsupportedError, match="attribute 'slope'"):
            open_session(model, **options)


def test_unknown_attributes_of_control_flow_and_inside_bodies_and_functions():
    def branch(name, **attributes):
        return make_graph([node("Abs", "x", name, **attributes)], {}, {name: X})

    inner = node("If", "c", "y", then_branch=branch("a", odd=1), else_branch=branch("b"))
    outer = node("If", "c", "y", then_branch=branch("a"), else_branch=branch("b"), odd=1)
    models = [make_model([each], {"x": X, "c": np.array(True)}, "y") for each in (inner, outer)]
    models.append(make_model([node("F", "x", "y", domain="local")], {"x": X}, "y"))
    body = [node("Abs", "a", "b", odd=1)]
    models[-1].functions.append(onnx.helper.make_function("local", "F", ["a"], ["b"], body, models[-1].opset_import))
    for model in models:
        with pytest.raises(ferrule.UnsupportedError, match="attribute 'odd'"):
            open_session(model, backends=["cpu"])


def test_the_fallback_gets_a_form_that_only_it_knows():
    """ONNX Runtime lets LayerNormalization have any attribute."""
    require_backend("onnxruntime")
    nodes = [node("Neg", "x", "n"), node("LayerNormalization", "n w", "y", tuned=1)]
    model = make_model(nodes, {"x": X}, {"y": X}, {"w": random(4)})
    session = open_session(model)
    assert_close(session.run(None, {"x": X}), run_onnxruntime(model, {"x": X}))
    assert [segment["backend"] for segment in session.report()["segments"]] == ["cpu", "onnxruntime"]


@pytest.mark.parametrize(("opset", "attributes"), [(21, {"__source": "a tool's note"}), (5, {"consumed_inputs": [0]})])
def test_attributes_that_onnx_gives_no_meaning_are_passed_over(opset, attributes):
    model = make_model([node("Relu", "x", "y", **attributes)], {"x": X}, "y", opset=opset)
    assert_close(open_session(model, backends=["cpu"]).run(None, {"x": X}), [np.maximum(X, 0)], 0)


def test_an_attribute_given_twice_is_an_error():
    twice = node("LeakyRelu", "x", "y", alpha=0.5)
    twice.attribute.append(onnx.helper.make_attribute("alpha", 0.25))
    with pytest.raises(ferrule.InvalidModelError, match="'alpha' twice"):
        open_session(make_model([twice], {"x": X}, "y"))


def test_one_operator_takes_its_attributes_types_from_the_schema():
    pooled = ferrule.Operator("GlobalLpPool", {"p": 1}, opset=1)(X)
    assert_close(pooled, np.abs(X).sum((2, 3), keepdims=True))
    assert_close(ferrule.Operator("GlobalLpPool", {"p": 1})(X), pooled)
