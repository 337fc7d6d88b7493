"""What loading makes of a model: weights in every stored form, functions, bodies, folding, and the limits."""

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, TensorProto, helper, numpy_helper
from support import assert_close, make_graph, make_model, node, open_session, random, run_ferrule, run_onnxruntime

import ferrule

X = random(2, 3)
NUMBER_TYPES = [
    each for each in TensorProto.DataType.values() if each not in (TensorProto.UNDEFINED, TensorProto.STRING)
]


def output_of(tensor):
    model = make_model([], {}, "w")
    sparse = isinstance(tensor, onnx.SparseTensorProto)
    (model.graph.sparse_initializer if sparse else model.graph.initializer).append(tensor)
    return run_ferrule(model, {})[0]


def operators(session):
    return [
        op
        for segment in session.report()["segments"]
        for op, count in segment["operators"].items()
        for _ in range(count)
    ]


# ---- Weights ----


@pytest.mark.parametrize("count", [0, 7, 1501])
@pytest.mark.parametrize("data_type", NUMBER_TYPES, ids=TensorProto.DataType.Name)
def test_raw_and_listed_elements(data_type, count):
    values = (np.random.default_rng(count).integers(-8, 8, count) | 1) * (np.arange(count) % 5 + 1)
    array = (abs(values) if data_type == TensorProto.FLOAT8E8M0 else values).astype(
        helper.tensor_dtype_to_np_dtype(data_type)
    )
    for tensor in (numpy_helper.from_array(array, "w"), helper.make_tensor("w", data_type, [count], array)):
        got, expected = output_of(tensor), numpy_helper.to_array(tensor)
        assert got.dtype == expected.dtype
        np.testing.assert_array_equal(got.astype(np.complex128), expected.astype(np.complex128))


def test_strings():
    words = ["", "ünï", "a b"] * 500
    assert (
        list(output_of(helper.make_tensor("w", TensorProto.STRING, [1500], [word.encode() for word in words]))) == words
    )


@pytest.mark.parametrize("data_type", [TensorProto.FLOAT, TensorProto.INT64, TensorProto.STRING])
@pytest.mark.parametrize("size", [2, 4, 2**39])
def test_a_wrong_number_of_elements(data_type, size):
    tensor = helper.make_tensor("w", data_type, [3], [b"a"] * 3 if data_type == TensorProto.STRING else [1, 2, 300])
    tensor.dims[0] = size
    with pytest.raises(ferrule.InvalidModelError, match=rf"tensor 'w'.*does not match its shape \[{size}\]"):
        output_of(tensor)


@pytest.mark.parametrize("columns", [5, 500])
@pytest.mark.parametrize("coordinates", [False, True])
def test_sparse_weights(columns, coordinates):
    def sparse(indices):
        indices = np.stack(np.divmod(indices, columns), 1) if coordinates else np.array(indices)
        values = numpy_helper.from_array(np.float32([7, 8]), "w")
        return helper.make_sparse_tensor(values, numpy_helper.from_array(indices), [3, columns])

    expected = np.zeros((3, columns), np.float32)
    expected.flat[[1, 12]] = 7, 8
    assert_close(output_of(sparse([1, 12])), expected, 0)
    with pytest.raises(ferrule.Error, match="index outside its shape"):
        output_of(sparse([1, 3 * columns]))


def test_every_form_of_constant():
    forms = {"value_int": 3, "value_ints": [1, 2], "value_float": 0.5, "value_floats": [1.5], "value_string": "a"}
    forms |= {"value_strings": ["b", "c"], "value": numpy_helper.from_array(random(40, 40))}
    model = make_model([node("Constant", "", name, **{name: value}) for name, value in forms.items()], {}, list(forms))
    assert_close(run_ferrule(model, {}), run_onnxruntime(model, {}), 0)


# ---- Functions ----


def function(name, inputs, outputs, nodes, defaults=None, overload=None):
    imports = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]
    protos = [helper.make_attribute(*item) for item in (defaults or {}).items()]
    return helper.make_function(
        "local", name, inputs.split(), outputs.split(), nodes, imports, attribute_protos=protos, overload=overload
    )


def call(op, inputs, outputs, **attributes):
    return node(op, inputs, outputs, domain="local", **attributes)


def referring(caller, kind=AttributeProto.FLOAT, **references):
    caller.attribute.extend(AttributeProto(name=name, ref_attr_name=to, type=kind) for name, to in references.items())
    return caller


def with_functions(nodes, outputs, *functions, inputs=None):
    model = make_model(nodes, inputs or {"x": X}, outputs)
    model.functions.extend(functions)
    return model


def leaky(alpha):
    return np.where(X > 0, X, np.float32(alpha) * X)


def test_attributes_pass_through_nested_functions():
    inner = function("Inner", "a", "b", [referring(node("LeakyRelu", "a", "b"), alpha="slope")], {"slope": 0.5})
    outer = function("Outer", "a", "b", [referring(call("Inner", "a", "b"), slope="given")])
    bare = function("Bare", "a", "b", [referring(node("LeakyRelu", "a", "b"), alpha="slope")])
    nodes = [call("Outer", "x", "y1", given=3.0), call("Outer", "x", "y2"), call("Bare", "x", "y3")]
    got = run_ferrule(with_functions(nodes, "y1 y2 y3", outer, inner, bare), {"x": X})
    assert_close(got, [leaky(3), leaky(0.5), leaky(0.01)])


def test_overloads_constants_and_left_out_arguments():
    scale = [referring(node("Constant", "", "k"), value_float="by"), node("Mul", "a k", "b")]
    functions = [
        function("F", "a", "b", scale, overload="scale"),
        function("F", "a low high", "b unused a", [node("Clip", "a low high", "b"), node("Neg", "a", "unused")]),
    ]
    nodes = [
        call("F", ["scaled", "", "zero"], ["clipped", "", "same"]),
        call("F", "x", "scaled", overload="scale", by=2.0),
        node("Constant", "", "zero", value_float=0.0),
    ]
    got = run_ferrule(with_functions(nodes, "clipped same", *functions), {"x": X})
    assert_close(got, [np.minimum(2 * X, 0), 2 * X])


@pytest.mark.parametrize("condition", [False, True])
def test_a_body_sees_the_names_of_the_place_where_it_is_written(condition):
    own = make_graph([referring(node("LeakyRelu", "x", "r"), alpha="slope")], {}, "r")
    choose = referring(node("If", "c", "y", else_branch=own), AttributeProto.GRAPH, then_branch="given")
    given = make_graph([node("Abs", "x", "r")], {}, "r")
    nodes = [node("Neg", "x", "negated"), call("F", "c negated", "y", given=given, slope=0.0)]
    feed = {"x": X, "c": np.array(condition)}
    got = run_ferrule(with_functions(nodes, "y", function("F", "c x", "y", [choose]), inputs=feed), feed)
    assert_close(got, [abs(X) if condition else np.maximum(-X, 0)])


def test_node_names_become_unique():
    nodes = [node("Neg", "x", "a", name="n"), node("Abs", "a", "b", name="n"), node("Neg", "b", "c")]
    nodes += [call("F", "c", "d", name="f"), call("F", "d", "y", name="f")]
    model = with_functions(nodes, "y", function("F", "a", "b", [node("Exp", "a", "b", name="exp")]))
    names = [name for segment in open_session(model).report()["segments"] for name in segment["nodes"]]
    assert len(set(names)) == 5
    assert {"n", "f/exp"} <= set(names)


# ---- Folding ----


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_large_weights_fold(backend):
    nodes = [
        node("Cast", "half", "full", to=TensorProto.FLOAT),
        node("Mul", "full two", "doubled"),
        node("Reshape", "doubled shape", "matrix"),
        node("Transpose", "matrix", "turned"),
        node("Split", "turned sizes", "w bias"),
        node("Gemm", "x w bias", "y"),
    ]
    weights = {
        "half": random(300 * 201, dtype=np.float16),
        "two": np.float32(2),
        "shape": [300, 201],
        "sizes": [200, 1],
    }
    feed = {"x": random(2, 200)}
    model = make_model(nodes, feed, "y", weights)
    session = open_session(model, backends=[backend])
    assert operators(session) == ["Gemm"]
    assert_close(session.run(None, feed), run_onnxruntime(model, feed))


def test_a_long_chain_of_large_constants_takes_linear_time():
    nodes = [node("Add", f"w{i} w{i}", f"w{i + 1}") for i in range(100)]
    w = random(2000)
    assert_close(run_ferrule(make_model(nodes, {}, "w100", {"w0": w}), {}), [w * 2.0**100], 0)


def test_a_huge_constant_is_not_made_at_load():
    model = make_model([node("ConstantOfShape", "shape", "y")], {}, "y", {"shape": [2**19, 2**19]})
    assert operators(open_session(model)) == ["ConstantOfShape"]


def test_a_constant_cannot_grow_huge_by_steps():
    nodes = [node("Tile", f"w{i} four", f"w{i + 1}") for i in range(16)] + [node("ReduceSum", "w16", "y")]
    assert "ReduceSum" in operators(open_session(make_model(nodes, {}, "y", {"w0": X[0], "four": [4]})))


def test_constant_branches_are_inlined():
    def branches(taken):
        return {
            "then_branch": make_graph([taken], {}, taken.output),
            "else_branch": make_graph([node("Exp", "x", "e")], {}, "e"),
        }

    inner = node("If", "yes", "r", **branches(node("Neg", "x", "n")))
    nodes = [node("Not", "no", "yes"), node("If", "yes", "y", **branches(inner))]
    session = open_session(make_model(nodes, {"x": X}, "y", {"no": np.array(False)}))
    assert operators(session) == ["Neg"]
    assert_close(session.run(None, {"x": X}), [-X])


def test_a_fault_in_a_branch_waits_until_the_branch_runs():
    faulty = make_graph([node("Gather", "w nine", "r")], {}, "r")
    choice = node("If", "c", "y", then_branch=faulty, else_branch=make_graph([node("Neg", "w", "n")], {}, "n"))
    session = open_session(make_model([choice], {"c": np.array(True)}, "y", {"w": X, "nine": [9]}))
    assert_close(session.run(None, {"c": np.array(False)}), [-X])
    with pytest.raises(ferrule.Error, match=r"Gather.*9"):
        session.run(None, {"c": np.array(True)})


def test_equal_nodes_merge_but_random_ones_do_not():
    nodes = [
        node(op, "x", name)
        for op, name in [("Exp", "a"), ("Exp", "b"), ("RandomNormalLike", "c"), ("RandomNormalLike", "d")]
    ]
    nodes += [node("LeakyRelu", "x", "e", alpha=0.1), node("LeakyRelu", "x", "f", alpha=0.2)]
    session = open_session(make_model(nodes, {"x": X}, "a b c d e f"))
    assert sorted(operators(session)) == ["Exp"] + ["LeakyRelu"] * 2 + ["RandomNormalLike"] * 2


# ---- Malformed models, and limits ----


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("Add", "x b", "y", name="first"), node("Neg", "y", "b")], "a cycle"),
        ([node("Add", "x ghost", "y", name="sum")], r"node 'sum' \(Add\): 'ghost' is not an input"),
        ([node("Neg", "x", "y"), node("Abs", "x", "y")], "'y' is defined twice"),
        ([node("Neg", "x", "z")], "output 0: 'y' is not an input"),
        ([node("Constant", "", "y")], "has no value"),
        ([node("If", "x", "y", then_branch=make_graph([], {}, "x"))], "no 'else_branch'"),
        ([node("Loop", ["", "", "x"], "y", body=make_graph([], {}, "x"))], "'body' has 0 inputs, but needs 3"),
        ([call("Same", "y", "y")], "nothing computes 'y'"),
        ([call("Same", "x x", "y")], "more inputs or outputs than its function"),
    ],
)
def test_a_malformed_graph_is_refused(nodes, message):
    with pytest.raises(ferrule.InvalidModelError, match=message):
        open_session(with_functions(nodes, "y", function("Same", "a", "a", [])))


def test_the_limit_on_nesting():
    with pytest.raises(ferrule.LimitExceededError, match="limit of 32, or a function calls itself"):
        open_session(with_functions([call("F", "x", "y")], "y", function("F", "a", "b", [call("F", "a", "b")])))


def test_the_limit_on_inlining():
    functions = [
        function(f"F{i}", "a", "c", [call(f"F{i + 1}", "a", "b"), call(f"F{i + 1}", "b", "c")]) for i in range(30)
    ]
    functions.append(function("F30", "a", "b", [node("Neg", "a", "b")]))
    with pytest.raises(ferrule.LimitExceededError, match="limit of 1000000 nodes"):
        open_session(with_functions([call("F0", "x", "y")], "y", *functions))


@pytest.mark.parametrize(("dims", "message"), [([1] * 13, "limit of 12"), ([2**31, 2**31], r"limit of 2\^40")])
def test_the_limits_on_tensors(dims, message):
    with pytest.raises(ferrule.LimitExceededError, match=message):
        output_of(TensorProto(name="w", data_type=TensorProto.FLOAT, dims=dims))
