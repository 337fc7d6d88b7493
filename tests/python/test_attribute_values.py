"""A value of an attribute that Ferrule does not know is refused by name at load, or left to the fallback."""

import functools

import numpy as np
import onnx
import pytest
from ml_support import ml_model
from onnx import helper
from onnx_cases import load_suite
from support import assert_close, make_model, node, open_session, random, require_backend, run_onnxruntime

import ferrule

# Any other attribute that is a string or an integer is a choice among a few values.
FREE_TEXT = """cats_strings classlabels_strings default_string delimiter equation keys_strings pattern pool_strings
    stopwords string_vocabulary values_strings"""
QUANTITIES = """axis batch_dims block_size blocksize chunk_size default_int64 dilation end group group_size hidden_size
    ignore_index k kv_num_heads left_window_size max_gram_length max_skip_count maxsplit min_gram_length num_groups
    num_heads num_outputs num_scan_inputs offset_group output_height output_width q_num_heads radix
    right_window_size rotary_embedding_dim sample_size sampling_ratio seed size start v_num_heads
    max_map n_supports n_targets replaced_value_int64 targets"""
ON_UNLESS_ZERO = "linear_before_reset multi_class one_class transA transB zeros"
OPEN_ENDED = {*FREE_TEXT.split(), *QUANTITIES.split(), *ON_UNLESS_ZERO.split(), "LpPool.p", "GlobalLpPool.p"}
UNKNOWN = {"INT": 777, "STRING": "unheard_of", "STRINGS": ["unheard_of"]}

X = random(1, 2, 4, 4)


def tabular_examples():
    tree = dict.fromkeys([f"nodes_{name}ids" for name in ("tree", "node", "feature", "truenode", "falsenode")], (0,))
    tree |= {"nodes_modes": ["LEAF"], "nodes_values": [0.0]}

    def votes(prefix):
        return {f"{prefix}_{name}": [0] for name in ("treeids", "nodeids", "ids")} | {f"{prefix}_weights": [1.0]}

    linear, vectors = {"coefficients": [1.0] * 4}, {"coefficients": [1.0] * 4, "rho": [0.0]}
    two_classes = {"coefficients": [1.0] * 8, "classlabels_ints": [0, 1]}
    scores = helper.make_map_type_proto(
        onnx.TensorProto.INT64, helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [])
    )
    rows = X[0, 0]
    return {
        op: ml_model(op, like, "y z" if op.endswith("Classifier") else "y", **attributes)
        for op, like, attributes in [
            ("TreeEnsembleClassifier", rows, tree | votes("class") | {"classlabels_int64s": [0, 1]}),
            ("TreeEnsembleRegressor", rows, tree | votes("target") | {"n_targets": 1}),
            ("SVMClassifier", rows, vectors | two_classes),
            ("SVMRegressor", rows, vectors),
            ("LinearClassifier", rows, two_classes),
            ("LinearRegressor", rows, linear),
            ("CastMap", scores, {}),
            ("Normalizer", rows, {}),
            ("OneHotEncoder", rows, {"cats_int64s": [0]}),
        ]
    }


@functools.cache
def examples():
    """A valid model of one node for each operator, from ONNX's cases if they have one."""
    found = {
        op: make_model([node(op, inputs, "y", **attributes)], {"x": X, "p": X[0, 0]}, "y", opset=22)
        for op, inputs, attributes in [
            ("GlobalLpPool", "x", {}),
            ("MaxRoiPool", "x p", {"pooled_shape": [1, 1]}),
            ("Multinomial", "p", {}),
            ("RandomNormal", "", {"shape": [1]}),
            ("RandomNormalLike", "x", {}),
            ("RandomUniform", "", {"shape": [1]}),
            ("RandomUniformLike", "x", {}),
            ("SequenceEmpty", "", {}),
        ]
    }
    sequence = helper.make_sequence_type_proto(helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None))
    found["ConcatFromSequence"] = make_model([node("ConcatFromSequence", "s", "y", axis=0)], {"s": sequence}, "y")
    found |= tabular_examples()
    for case, model, _, _ in load_suite("node"):
        if len(model.graph.node) == 1 and "expanded" not in case.name:
            op = model.graph.node[0].op_type
            if op not in found or model.opset_import[0].version > found[op].opset_import[0].version:
                found[op] = model
    return found


def choices():
    """Yields (operator, attribute, kind) for the newest version of each operator of ONNX's that Ferrule has."""
    known = {(row["domain"], row["op"]) for row in ferrule.operators(backends=["reference"])}
    for schema in onnx.defs.get_all_schemas():
        for name, attribute in schema.attributes.items():
            is_open = {name, f"{schema.name}.{name}"} & OPEN_ENDED
            if (schema.domain, schema.name) in known and attribute.type.name in UNKNOWN and not is_open:
                yield schema.name, name, attribute.type.name


def with_attribute(model, name, value):
    changed = onnx.ModelProto()
    changed.CopyFrom(model)
    attributes = changed.graph.node[0].attribute
    kept = [each for each in attributes if each.name != name]
    del attributes[:]
    attributes.extend([*kept, helper.make_attribute(name, value)])
    return changed


def outcome(model):
    try:
        open_session(model, backends=["cpu", "reference"])
    except ferrule.Error as error:
        return error
    return None


def test_every_choice_refuses_a_value_that_it_does_not_know():
    wrong, tried = [], list(choices())
    for op, name, kind in tried:
        assert outcome(examples()[op]) is None, op
        error = outcome(with_attribute(examples()[op], name, UNKNOWN[kind]))
        if not isinstance(error, ferrule.UnsupportedError) or f"'{name}' " not in str(error) or "opset" in str(error):
            wrong.append(f"{op}.{name}: {error!r}")
    assert not wrong, "\n".join(wrong)
    assert len(tried) > 130


@pytest.mark.parametrize(
    ("op", "name", "value"),
    [
        ("Scan", "scan_input_directions", [2]),
        ("Scan", "scan_output_directions", [-1]),
        ("ScatterND", "reduction", "add\0more"),
        ("StringNormalizer", "locale", "tr_TR.UTF-8"),
        ("Cast", "to", 0),
        ("Cast", "to", -1),
    ],
)
def test_other_values(op, name, value):
    with pytest.raises(ferrule.UnsupportedError, match=f"attribute '{name}' is"):
        open_session(with_attribute(examples()[op], name, value), backends=["reference"])


def test_the_fallback_gets_a_value_that_only_it_knows():
    require_backend("onnxruntime")
    model = make_model([node("ReduceMax", "x", "y", axes=[1], keepdims=2)], {"x": X}, "y", opset=13)
    session = open_session(model)
    assert_close(session.run(None, {"x": X}), run_onnxruntime(model, {"x": X}))
    assert [segment["backend"] for segment in session.report()["segments"]] == ["onnxruntime"]


def constant_model(inputs="", outputs="y", **attributes):
    return make_model([node("Constant", inputs, outputs, **attributes)], {"x": X}, "y")


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (constant_model(amount=1), ferrule.UnsupportedError, "attribute 'amount'"),
        (constant_model(value_int=1, weight=2.0), ferrule.UnsupportedError, "attribute 'weight'"),
        (constant_model(value_float=1), ferrule.UnsupportedError, "attribute 'value_float'"),
        (constant_model("x", value_int=1), ferrule.UnsupportedError, "input 'x'"),
        (constant_model("", "y z", value_int=1), ferrule.UnsupportedError, "output 'z'"),
        (constant_model(value_float=1.0, value_int=1), ferrule.InvalidModelError, "second value"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_constant_has_one_value_and_nothing_else(model, error, message):
    with pytest.raises(error, match=message):
        open_session(model)


def test_a_constant_may_carry_a_tools_note():
    assert_close(open_session(constant_model(__note=5, value_int=3)).run(None, {"x": X}), [np.int64(3)])
