"""The operators of ai.onnx.ml other than trees, and those of com.microsoft that scikit-learn's exports use."""

import gc

import numpy as np
import pytest
from ml_support import ML, check, ml_model
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from support import make_model, node, open_onnxruntime, open_session, random, run_cli

import ferrule

NUMBERS = [np.float32, np.float64, np.int32, np.int64]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]


def numbers(*shape, seed=1):
    return random(*shape, seed=seed).ravel().tolist()


def table(dtype, rows=37):
    return (3 * random(rows, 4)).astype(dtype)


def strings(*items):
    return np.array(items, object)


# ---- Linear models and support vector machines ----


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("targets", [1, 3])
def test_linear_regressor(targets, transform):
    x = table(np.float32)
    for intercepts in None, numbers(targets):
        attributes = {"coefficients": numbers(targets, 4), "intercepts": intercepts, "post_transform": transform}
        check(ml_model("LinearRegressor", x, targets=targets, **attributes), x, x[:1])


@pytest.mark.parametrize(("transform", "dtype"), list(zip(TRANSFORMS, NUMBERS, strict=True)))
@pytest.mark.parametrize(("scores", "classes"), [(1, 2), (2, 2), (4, 4)])
def test_linear_classifier(scores, classes, transform, dtype):
    x = table(dtype)
    attributes = {"coefficients": numbers(scores, 4), "intercepts": numbers(scores), "post_transform": transform}
    for labels in {"classlabels_ints": [7, 3, 9, 1][:classes]}, {"classlabels_strings": list("dcba")[:classes]}:
        check(ml_model("LinearClassifier", x, "label scores", **labels, **attributes), x, x[0])


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
@pytest.mark.parametrize(("vectors", "one_class"), [(0, 0), (45, 0), (45, 1)])
def test_svm_regressor(vectors, one_class, kernel):
    x = table(np.float32)
    attributes = {"coefficients": numbers(vectors or 4), "support_vectors": numbers(vectors, 4) or None, "rho": [0.3]}
    settings = {"kernel_type": kernel, "kernel_params": [0.1, 0.5, 3.0], "one_class": one_class}
    check(ml_model("SVMRegressor", x, n_supports=vectors, **attributes, **settings), x, x[:1], tolerance=1e-4)


@pytest.mark.parametrize("with_probabilities", [False, True])
@pytest.mark.parametrize("per_class", [[4, 9], [3, 40, 5], [2, 3, 0, 4, 1]], ids=len)
@pytest.mark.parametrize(
    ("kernel", "transform", "dtype"), list(zip(["RBF", "POLY", "LINEAR", "SIGMOID"], TRANSFORMS, NUMBERS, strict=True))
)
def test_svm_classifier(kernel, transform, dtype, per_class, with_probabilities):
    x, classes, vectors = table(dtype), len(per_class), sum(per_class)
    pairs = classes * (classes - 1) // 2
    attributes = {
        "classlabels_ints": [8, 6, 4, 2, 0][:classes],
        "vectors_per_class": per_class,
        "support_vectors": numbers(vectors, 4),
        "coefficients": [each / 8 for each in numbers(classes - 1, vectors)],
        "rho": numbers(pairs),
        "kernel_type": kernel,
        "kernel_params": [0.1, 0.5, 2.0],
        "post_transform": transform,
    }
    if with_probabilities:
        attributes |= {"prob_a": numbers(pairs, seed=2), "prob_b": numbers(pairs, seed=3)}
    check(ml_model("SVMClassifier", x, "label scores", **attributes), x, x[:1], tolerance=1e-4)


def test_svm_classifier_without_support_vectors():
    x = table(np.float32)
    attributes = {"coefficients": numbers(3, 4), "rho": [0.5], "kernel_params": [0.0] * 3}
    check(ml_model("SVMClassifier", x, "label scores", classlabels_strings=list("abc"), **attributes), x)


@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("is_constant", [False, True])
def test_small_distances_between_large_points_are_kept(is_constant, dtype, metric):
    x, points = 1000 + random(39, 7, dtype=dtype), 1000 + random(71, 7, dtype=dtype)
    squares = ((x.astype(np.float64)[:, None] - points) ** 2).sum(2)
    feed, weights = ({"x": x}, {"p": points}) if is_constant else ({"x": x, "p": points}, {})
    model = make_model([node("CDist", "x p", "y", domain="com.microsoft", metric=metric)], feed, "y", weights)
    expected = (np.sqrt(squares) if metric == "euclidean" else squares).astype(dtype)
    check(model, feed, expected=[[expected]], tolerance=8 * np.finfo(dtype).eps, threads=2)


# ---- Features ----


@pytest.mark.parametrize("dtype", NUMBERS)
def test_scaler_and_normalizer(dtype):
    x = table(dtype)
    x[3] = 0
    for size in 1, 4:
        check(ml_model("Scaler", x, offset=numbers(size), scale=numbers(size, seed=2)), x, x[0], tolerance=0)
    for norm in "MAX", "L1", "L2":
        check(ml_model("Normalizer", x, norm=norm), x, x[0])


def test_imputer_and_binarizer():
    x = np.float32([[np.nan, 1, 2], [0, np.nan, 1]])
    for replaced in np.nan, 1.0:
        for imputed in [7.0], [7.0, 8.0, 9.0]:
            check(ml_model("Imputer", x, imputed_value_floats=imputed, replaced_value_float=replaced), x)
    x = np.int64([[2**60, 2**60 + 1]])
    check(ml_model("Imputer", x, imputed_value_int64s=[3, 4], replaced_value_int64=2**60), x)
    for x in map(table, NUMBERS):
        check(ml_model("Binarizer", x, threshold=-0.5), x, expected=[[(x > -0.5).astype(x.dtype)]])


def test_feature_vectorizer_cuts_and_pads():
    feed = {"x": table(np.int64, 3), "v": table(np.int64, 6).reshape(3, 2, 4), "w": table(np.int64, 3)}
    model = make_model([node("FeatureVectorizer", "x v w", "y", domain=ML, inputdimensions=[2, 8, 6])], feed, "y")
    check(model, feed)


@pytest.mark.parametrize(
    "x", [strings("a", "b", "c"), random(4, 3), np.arange(12).reshape(2, 2, 3)], ids=["vector", "matrix", "stack"]
)
def test_array_feature_extractor(x):
    feed = {"x": x, "i": np.int64([[2, 0], [2, 1]])}
    model = make_model([node("ArrayFeatureExtractor", "x i", "y", domain=ML)], feed, "y")
    check(model, feed, tolerance=0)
    with pytest.raises(ferrule.InvalidArgumentError, match="index 3 is out of range"):
        open_session(model).run(None, feed | {"i": feed["i"] + 1})


# ---- Encoders ----


def tensor(values, dtype):
    return numpy_helper.from_array(np.array(values, dtype))


@pytest.mark.parametrize(
    ("version", "x", "attributes"),
    [
        (1, strings("b", "z", "a"), {"classes_strings": ["a", "b", "a"], "default_int64": 9}),
        (1, np.int64([1, 2, -1]), {"classes_strings": ["a", "b"]}),
        (2, strings("a", "", "é", "z"), {"keys_strings": ["é", "", "a", "a"], "values_int64s": [1, 2, 3, 4]}),
        (2, np.int64([5, -(2**62), 0]), {"keys_int64s": [-(2**62), 5], "values_strings": ["low", "five"]}),
        (
            4,
            np.float32([np.nan, -0.0, 2]),
            {"keys_floats": [0.0, np.nan], "values_floats": [7.0, 8.0], "default_float": 9.0},
        ),
        (4, np.int64([1, 2]), {"keys_int64s": [1], "values_floats": [3.0]}),
        (4, np.int64([1, 2, 3]), {"keys_int64s": [2], "values_strings": ["two"], "default_string": "other"}),
        (
            4,
            np.arange(1500, 2100),
            {
                "keys_tensor": tensor(range(2000), np.int64),
                "values_tensor": tensor(np.arange(2000) / 3, np.float64),
                "default_tensor": tensor([0.5], np.float64),
            },
        ),
    ],
)
def test_label_encoder(version, x, attributes):
    check(ml_model("LabelEncoder", x, version=version, **attributes), x, tolerance=0)


def test_label_encoder_follows_the_standard_on_repeated_keys_and_nans():
    x = np.int64([1])
    model = ml_model("LabelEncoder", x, version=4, keys_int64s=[1, 1], values_int64s=[3, 4])
    check(model, x, expected=[ReferenceEvaluator(model).run(None, {"x": x})])
    x = np.float32([np.nan, 1])
    model = ml_model("LabelEncoder", x, version=2, keys_floats=[np.nan], values_int64s=[6])
    check(model, x, expected=[[np.int64([6, -1])]])


@pytest.mark.parametrize("x", [strings("b", "a long label", "z"), np.int64([[4, 9], [0, 2]])], ids=["strings", "ints"])
def test_category_mapper(x):
    pairs = {"cats_strings": ["a long label", "b", "c", "b"], "cats_int64s": [9, 4, 4, 2]}
    check(ml_model("CategoryMapper", x, default_string="?", default_int64=-5, **pairs), x)


def test_one_hot_encoder():
    for x in table(np.int64, 80), table(np.float64), np.float32([np.nan, 1e30, -0.5, 2.9]):
        check(ml_model("OneHotEncoder", x, cats_int64s=[2, 0, -3]), x)
    x = strings("b", "é", "a").reshape(3, 1)
    check(ml_model("OneHotEncoder", x, cats_strings=["a", "b"]), x)
    with pytest.raises(ferrule.InvalidArgumentError, match="'é' is not one of its categories"):
        open_session(ml_model("OneHotEncoder", x, cats_strings=["a", "b"], zeros=0)).run(None, {"x": x})


@pytest.mark.parametrize("positive", [0, 1])
def test_murmur_hash(positive):
    texts = strings(*("héllo, world"[:length] for length in range(12)))
    for x in texts, *map(table, NUMBERS), np.uint32([7]), np.uint64([2**63]):
        hasher = node("MurmurHash3", "x", "y", domain="com.microsoft", seed=42, positive=positive)
        check(make_model([hasher], {"x": x}, "y"), x)


# ---- Maps ----


def map_type(keys, values):
    return helper.make_map_type_proto(keys, helper.make_tensor_type_proto(values, []))


def zip_model(labels):
    is_text = isinstance(labels[0], str)
    maps = helper.make_sequence_type_proto(map_type(TensorProto.STRING if is_text else TensorProto.INT64, 1))
    zipper = node("ZipMap", "x", "y", domain=ML, **{"classlabels_strings" if is_text else "classlabels_int64s": labels})
    return make_model([zipper], {"x": (np.float32, None)}, {"y": maps})


@pytest.mark.parametrize("labels", [[7, -2, 2**40, 7], ["b", "é", "", "B"]], ids=["ints", "strings"])
def test_zip_map_gives_onnx_runtimes_dicts_in_its_order(labels):
    model = zip_model(labels)
    ours, theirs = open_session(model), open_onnxruntime(model)
    assert ours.get_outputs()[0].type == theirs.get_outputs()[0].type
    for x in random(50, 4), random(4), random(0, 4):
        (got,), (expected,) = ours.run(None, {"x": x}), theirs.run(None, {"x": x})
        assert repr(got) == repr(expected)
    with pytest.raises(ferrule.InvalidArgumentError, match="a column for each of its 4 labels"):
        ours.run(None, {"x": random(2, 3)})


def test_maps_pass_through_identity_and_a_bundle_and_outlive_their_session(tmp_path):
    model = zip_model(["no", "yes"])
    model.graph.node.append(node("Identity", "y", "z"))
    model.graph.output.append(helper.make_value_info("z", model.graph.output[0].type))
    open_session(model).save(tmp_path / "maps.ferrule")
    y, z = open_session(tmp_path / "maps.ferrule").run(None, {"x": np.float32([[0.25, 0.75], [1, 0]])})
    gc.collect()
    assert y == z == [{"no": 0.25, "yes": 0.75}, {"no": 1, "yes": 0}]
    y[0].clear()
    assert y[1] == z[1]


def test_the_command_line_prints_maps(tmp_path):
    (tmp_path / "model.onnx").write_bytes(zip_model(["no", "yes"]).SerializeToString())
    np.savez(tmp_path / "x.npz", x=np.float32([[0.25, 0.75]]))
    printed = run_cli("run", tmp_path / "model.onnx", "-i", tmp_path / "x.npz").stdout
    assert 'y.0 map of 2 "yes" 0.75 "no" 0.25' in " ".join(printed.split())


@pytest.mark.parametrize(
    ("keys", "values", "given", "expected"),
    [
        (TensorProto.STRING, TensorProto.FLOAT, {"c": 1.5, "a": 2.0, "other": 9.0}, None),
        (TensorProto.INT64, TensorProto.FLOAT, {5: 0.5, 6: 1.0}, None),
        # ONNX Runtime's binding cannot pass these.
        (TensorProto.STRING, TensorProto.DOUBLE, {}, np.zeros(4)),
        (TensorProto.STRING, TensorProto.INT64, {"b": 2**40}, np.int64([0, 2**40, 0, 0])),
        (TensorProto.INT64, TensorProto.STRING, {3: "three"}, strings("", "three", "")),
    ],
)
def test_dict_vectorizer(keys, values, given, expected):
    words = {"string_vocabulary": list("abca")} if keys == TensorProto.STRING else {"int64_vocabulary": [5, 3, 4]}
    model = ml_model("DictVectorizer", map_type(keys, values), **words)
    check(model, given, expected=None if expected is None else [[expected[None]]])


@pytest.mark.parametrize("form", ["DENSE", "SPARSE"])
@pytest.mark.parametrize("to", ["TO_FLOAT", "TO_INT64"])
def test_cast_map(to, form):
    model = ml_model("CastMap", map_type(TensorProto.INT64, TensorProto.FLOAT), cast_to=to, map_form=form, max_map=5)
    check(model, {3: 2.5, 0: -1.0, 8: 4.0})


@pytest.mark.parametrize(
    ("values", "given", "to", "expected"),
    [
        (TensorProto.STRING, {2: "12", 0: "-3.5"}, "TO_FLOAT", np.float32([-3.5, 0, 12])),
        (TensorProto.STRING, {1: "word"}, "TO_STRING", strings("0", "word", "0")),
        (TensorProto.FLOAT, {0: 2.5, 1: 0.25, 2: -1.5}, "TO_STRING", strings("2.5", "0.25", "-1.5")),
    ],
)
def test_cast_map_with_strings(values, given, to, expected):
    model = ml_model("CastMap", map_type(TensorProto.INT64, values), cast_to=to, map_form="SPARSE", max_map=3)
    check(model, given, expected=[[expected[None]]])


# ---- Malformed models and inputs ----

SVM = {"classlabels_ints": [0, 1], "vectors_per_class": [1, 1], "support_vectors": [1.0, 2.0], "rho": [0.0]}
SVM["coefficients"] = [1.0, -1.0]


@pytest.mark.parametrize(
    ("op", "attributes", "message"),
    [
        ("LinearRegressor", {"coefficients": [1.0] * 5, "targets": 2}, "5 coefficients do not make 2 rows"),
        ("LinearRegressor", {"coefficients": [1.0], "targets": 0}, "do not make 0 rows"),
        ("LinearRegressor", {"coefficients": [1.0], "intercepts": [1.0, 2.0]}, "'intercepts' has 2 elements"),
        ("LinearClassifier", {"coefficients": [1.0]}, "needs labels"),
        ("SVMRegressor", {"coefficients": [1.0], "rho": [0.0], "n_supports": -1}, "do not make -1 vectors"),
        ("SVMClassifier", SVM | {"vectors_per_class": [3, -1]}, "cannot have -1 support vectors"),
        ("SVMClassifier", SVM | {"vectors_per_class": [2]}, "'vectors_per_class' has 1 elements"),
        ("SVMClassifier", SVM | {"coefficients": [1.0]}, "'coefficients' has 1 elements"),
        ("SVMClassifier", SVM | {"prob_a": [1.0]}, "'prob_b' has 0 elements"),
        ("SVMClassifier", SVM | {"kernel_params": [1.0]}, "'kernel_params' has 1 elements"),
        ("Scaler", {"offset": [1.0] * 2, "scale": [1.0] * 3}, "2 offsets but 3 scales"),
        ("Imputer", {"imputed_value_int64s": [1]}, "needs 'imputed_value_floats'"),
        ("FeatureVectorizer", {"inputdimensions": [1, 2]}, "'inputdimensions' has 2 elements"),
        ("CategoryMapper", {"cats_strings": ["a"], "cats_int64s": [1, 2]}, "differ in number"),
        ("OneHotEncoder", {}, "needs categories"),
        ("CastMap", {}, "must be a map from int64"),
    ],
)
def test_a_malformed_node_is_refused_at_load(op, attributes, message):
    with pytest.raises(ferrule.InvalidModelError, match=message):
        open_session(ml_model(op, table(np.float32), **attributes), backends=["cpu", "reference"])


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("LinearRegressor", {"coefficients": [1.0] * 3}),
        ("Scaler", {"offset": [1.0] * 3, "scale": [1.0] * 3}),
        ("Imputer", {"imputed_value_floats": [1.0] * 3}),
    ],
)
def test_too_few_features_are_an_error(op, attributes):
    x = random(3, 1)
    with pytest.raises(ferrule.InvalidArgumentError, match=op):
        open_session(ml_model(op, x, **attributes)).run(None, {"x": x})
