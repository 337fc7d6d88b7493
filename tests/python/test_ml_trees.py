"""Tree ensembles, against ONNX Runtime and against walking the trees in Python."""

import numpy as np
import pytest
from ml_support import ML, check, ml_model
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from random_forests import FEATURES, MODES, Node, by_ids, by_positions, grow, leaf_of, samples
from support import CPU_ISAS, assert_close, make_model, node, open_session, run_onnxruntime, run_whole

import ferrule

TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
X = np.float32([[0], [1]])


def batches(rng, dtype=np.float32):
    """One row and a few take another way than a part of a block and several blocks."""
    return [samples(rng, rows, dtype) for rows in (1, 7, 41, 300)]


def voter(rng, targets, each=1, low=-1.0, high=1.0):
    """Makes leaves that vote for `each` of these targets."""
    return lambda: {int(t): float(np.float32(rng.uniform(low, high))) for t in rng.permutation(targets)[:each]}


def walked(trees, x, targets):
    """The sums of the votes, by Python."""
    sums = np.zeros((len(x), targets), x.dtype)
    for row, sample in zip(sums, x, strict=True):
        for tree in trees:
            for target, weight in leaf_of(tree, sample).votes.items():
                row[target] += x.dtype.type(weight)
    return sums


# ---- Regressors ----


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("modes", [*([mode] for mode in MODES), MODES], ids=[*MODES, "all"])
def test_every_mode_with_missing_values(modes, dtype):
    rng = np.random.default_rng(len(modes[0]) + len(modes))
    trees = [grow(rng, leaves, voter(rng, [0]), modes) for leaves in (1, 2, 9, 40, 70)]
    feeds = batches(rng, dtype)
    expected = [[walked(trees, x, 1).astype(np.float32)] for x in feeds]
    attributes = by_ids(trees, "target", dtype if dtype == np.float64 else None)
    model = ml_model("TreeEnsembleRegressor", feeds[0], version=3, n_targets=1, **attributes)
    check(model, *feeds, expected=expected, tolerance=0)
    check(model, feeds[2], tolerance=0)


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize(("targets", "each"), [(1, 1), (3, 1), (6, 6), (9, 2), (70, 1)])
def test_aggregates_of_dense_and_sparse_votes(targets, each, aggregate):
    rng = np.random.default_rng(targets)
    trees = [grow(rng, 12, voter(rng, targets, each)) for _ in range(5)]
    bases = rng.random(targets).tolist() if each == targets else None
    attributes = by_ids(trees, "target") | {"base_values": bases, "n_targets": targets}
    for dtype in np.float32, np.float64:
        feeds = batches(rng, dtype)[1:3]
        model = ml_model("TreeEnsembleRegressor", feeds[0], aggregate_function=aggregate, **attributes)
        check(model, *feeds, tolerance=1e-6)


def test_a_target_without_a_vote_keeps_its_base():
    """ONNX Runtime gives it 0."""
    tree = Node([Node(votes={1: 1.0}), Node(votes={0: 2.0})], {}, "BRANCH_LEQ", 0, (0.5,))
    model = ml_model("TreeEnsembleRegressor", X, n_targets=2, base_values=[10.0, 20.0], **by_ids([tree], "target"))
    check(model, X, expected=[ReferenceEvaluator(model).run(None, {"x": X})])


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("targets", [1, 4])
def test_a_regressors_transform(targets, transform):
    rng = np.random.default_rng(0)
    trees = [grow(rng, 8, voter(rng, targets, 2, 0.02, 0.2)) for _ in range(2)]
    x = samples(rng, 30, np.float32)
    attributes = by_ids(trees, "target") | {"post_transform": transform, "n_targets": targets}
    check(ml_model("TreeEnsembleRegressor", x, **attributes), x, tolerance=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_thresholds_that_are_not_ordinary_numbers(dtype):
    rng = np.random.default_rng(1)
    trees = [
        Node([Node(votes={i: 1.0}), Node(votes={i: 2.0})], {}, mode, 0, (limit,), missing)
        for i, (mode, limit, missing) in enumerate(
            (mode, limit, missing)
            for mode in MODES[:-1]
            for limit in (np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0)
            for missing in (False, True)
        )
    ]
    x = samples(rng, 200, dtype)
    model = ml_model("TreeEnsembleRegressor", x, n_targets=len(trees), **by_ids(trees, "target"))
    check(model, x, expected=[[walked(trees, x, len(trees)).astype(np.float32)]], tolerance=0)


def test_float32_samples_meet_float64_thresholds_exactly():
    tree = Node([Node(votes={0: 1.0}), Node(votes={0: 2.0})], {}, "BRANCH_LEQ", 0, (1 - 1e-12,))
    model = ml_model("TreeEnsembleRegressor", X, version=3, n_targets=1, **by_ids([tree], "target", np.float64))
    check(model, X, expected=[[np.float32([[2], [1]])]])


def test_answers_do_not_depend_on_the_batch_or_the_threads():
    rng = np.random.default_rng(2)
    trees = [grow(rng, int(rng.integers(2, 30)), voter(rng, [i % 3])) for i in range(300)]
    trees.append(grow(rng, 2000, voter(rng, [0])))
    x = samples(rng, 500, np.float32)
    model = ml_model("TreeEnsembleRegressor", x, n_targets=3, **by_ids(trees, "target"))
    (whole,) = run_whole("reference", model, {"x": x})
    np.testing.assert_array_equal(whole[:20], walked(trees, x[:20], 3))
    parts = [slice(None), slice(0, 1), slice(3, 23), slice(100, 229), slice(0, 0)]
    check(model, *(x[part] for part in parts), expected=[[whole[part]] for part in parts], tolerance=0, threads=2)


def test_nodes_may_have_any_ids_and_any_order_after_their_root():
    rng = np.random.default_rng(8)
    trees = [grow(rng, 20, voter(rng, [0])) for _ in range(3)]
    attributes = by_ids(trees, "target")
    order = np.argsort(np.sign(attributes["nodes_nodeids"]) * rng.random(3 * 39), kind="stable")
    for name, column in attributes.items():
        column = np.array(column)[order if name.startswith("nodes_") else slice(None)]
        attributes[name] = (500 - 7 * column if name.endswith(("nodeids", "treeids")) else column).tolist()
    x = samples(rng, 50, np.float32)
    check(ml_model("TreeEnsembleRegressor", x, n_targets=1, **attributes), x, expected=[[walked(trees, x, 1)]])


def test_a_vector_is_one_sample_and_a_view_is_read_in_place():
    rng = np.random.default_rng(3)
    trees = [grow(rng, 20, voter(rng, [0]))]
    attributes = by_ids(trees, "target") | {"n_targets": 1}
    x = samples(rng, 50, np.float32)
    check(ml_model("TreeEnsembleRegressor", x, **attributes), x[0], expected=[[walked(trees, x[:1], 1)]])
    nodes = [node("Transpose", "x", "t"), node("TreeEnsembleRegressor", "t", "y", domain=ML, **attributes)]
    check(make_model(nodes, {"x": (np.float32, None)}, "y"), x.T.copy(), x[:3].T.copy())


# ---- TreeEnsemble ----


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_tree_ensemble_with_sets_and_shared_nodes(dtype):
    rng = np.random.default_rng(4)
    trees = [grow(rng, leaves, lambda: {int(rng.integers(3)): rng.integers(9) / 2}, MODES) for leaves in (2, 30, 90)]
    trees.append(Node([trees[1], trees[2].children[0]], {}, "BRANCH_LT", 1, (0.5,)))
    feeds = batches(rng, dtype)
    model = ml_model("TreeEnsemble", feeds[0], version=5, n_targets=3, **by_positions(trees, dtype))
    check(model, *feeds, expected=[[walked(trees, x, 3)] for x in feeds], tolerance=0)


@pytest.mark.parametrize(("aggregate", "transform"), [(0, 1), (1, 2), (2, 0), (3, 3), (0, 4)])
def test_tree_ensemble_numbers_its_aggregates_and_transforms(aggregate, transform):
    """ONNX Runtime swaps the numbers of two transforms, so it is asked by their names."""
    rng = np.random.default_rng(5)
    trees = [grow(rng, 6, voter(rng, [i % 2], 1, 0.1, 0.7)) for i in range(4)]
    x = samples(rng, 30, np.float32)
    settings = {"aggregate_function": aggregate, "post_transform": transform, "n_targets": 2}
    model = ml_model("TreeEnsemble", x, version=5, **settings, **by_positions(trees, np.float32))
    settings |= {
        "aggregate_function": ["AVERAGE", "SUM", "MIN", "MAX"][aggregate],
        "post_transform": TRANSFORMS[transform],
    }
    older = ml_model("TreeEnsembleRegressor", x, **settings, **by_ids(trees, "target"))
    check(model, x, expected=[run_onnxruntime(older, {"x": x})], tolerance=1e-4)


def test_a_ladder_of_shared_nodes_is_not_unfolded():
    """It has 2^200 paths."""
    top = [Node(votes={0: 1.0}), Node(votes={0: 2.0})]
    for level in range(200):
        top = [Node(top[::order], {}, "BRANCH_LEQ", level % FEATURES, (level % 7 - 3.0,)) for order in (1, -1)]
    x = samples(np.random.default_rng(6), 40, np.float32)
    model = ml_model("TreeEnsemble", x, version=5, n_targets=1, **by_positions(top[:1], np.float32))
    check(model, x, x[:2], expected=[[walked(top[:1], each, 1)] for each in (x, x[:2])])


# ---- Classifiers ----


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
@pytest.mark.parametrize(("each", "bases", "transform"), [(5, 0, "NONE"), (1, 0, "SOFTMAX_ZERO"), (2, 5, "SOFTMAX")])
def test_many_classes(each, bases, transform, dtype):
    """A class that has had no vote cannot win, even if all the votes are negative."""
    rng = np.random.default_rng(each)
    trees = [grow(rng, 15, voter(rng, 5, each, -1, 0.3), MODES[:4]) for _ in range(3)]
    labels = {"classlabels_strings": list("vwxyz")} if each == 1 else {"classlabels_int64s": [9, -1, 4, 2**40, 0]}
    attributes = by_ids(trees, "class") | labels | {"base_values": rng.random(bases).tolist() or None}
    feeds = batches(rng, dtype)[1:3]
    check(ml_model("TreeEnsembleClassifier", feeds[0], "label scores", post_transform=transform, **attributes), *feeds)


@pytest.mark.parametrize(
    ("voted", "low", "base", "transform"),
    [
        *((0, low, base, "NONE") for low in (0, -0.4) for base in (None, [0.1])),
        (0, -0.4, [0.1], "LOGISTIC"),
        (0, -0.4, None, "SOFTMAX"),
        (1, 0, None, "NONE"),
        (1, -0.4, None, "LOGISTIC"),
    ],
)
def test_two_classes_with_one_score(voted, low, base, transform):
    rng = np.random.default_rng(7)
    attributes = by_ids([grow(rng, 15, voter(rng, [voted], 1, low, 0.4)) for _ in range(3)], "class")
    attributes |= {"classlabels_int64s": [5, 7], "base_values": base, "post_transform": transform}
    x = samples(rng, 60, np.float32)
    check(ml_model("TreeEnsembleClassifier", x, "label scores", **attributes), x)


def stump(first, second, **attributes):
    tree = Node([Node(votes=second), Node(votes=first)], {}, "BRANCH_LEQ", 0, (0.5,))
    attributes = by_ids([tree], "class") | {"classlabels_int64s": [5, 7]} | attributes
    return ml_model("TreeEnsembleClassifier", X, "label scores", **attributes)


def test_the_label_is_that_of_the_higher_score_where_onnx_runtime_errs():
    scores = np.float32([[0.8, 0.2], [0.3, 0.7]])
    check(stump({0: 0.8, 1: 0.2}, {0: 0.3, 1: 0.7}), X, expected=[[np.int64([5, 7]), scores]])
    scores = np.float32(1 / (1 + np.exp([[0.2, -0.2], [0.7, -0.7]])))
    check(stump({0: 0.2}, {0: 0.7}, post_transform="LOGISTIC"), X, expected=[[np.int64([7, 7]), scores]])


@pytest.mark.parametrize("wanted", ["label", "scores"])
def test_one_output_alone(wanted):
    model = stump({0: 1.0}, {2: 1.0}, classlabels_int64s=[3, 4, 5])
    expected = {"label": [3, 5], "scores": [[1, 0, 0], [0, 0, 1]]}[wanted]
    assert open_session(model).run([wanted], {"x": X})[0].tolist() == expected


def test_a_batch_splits_and_a_bundle_keeps_the_layout(tmp_path):
    rng = np.random.default_rng(9)
    attributes = by_ids([grow(rng, 30, voter(rng, 3, 3), MODES) for _ in range(4)], "class")
    port, feed = (np.float32, ["n", FEATURES]), {"x": samples(rng, 90, np.float32)}
    model = ml_model("TreeEnsembleClassifier", port, "label scores", classlabels_int64s=[3, 4, 5], **attributes)
    expected = run_onnxruntime(model, feed)
    session = open_session(model, batch_split=3)
    assert_close(session.run(None, feed), expected)
    assert session.report()["batch_split"]["parts"] == 3

    session = open_session(model)
    session.build([feed])
    session.save(tmp_path / "forest.ferrule")
    for isa in CPU_ISAS:
        assert_close(open_session(tmp_path / "forest.ferrule", cpu_isa=isa).run(None, feed), expected)


# ---- Malformed trees ----

TREE = Node([Node(votes={0: 1.0}), Node(votes={0: 2.0})], {}, "BRANCH_LEQ", 0, (0.5,))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "has a cycle"),
        ({"nodes_modes": ["BRANCH_LT"] * 3}, "has a cycle"),
        ({"nodes_falsenodeids": [3, 0, 0]}, "'nodes_falsenodeids' names node 3 of tree 0"),
        ({"nodes_treeids": [0, 0, 1]}, "names node 2 of tree 0"),
        ({"nodes_nodeids": [0, 1, 1]}, "node 1 of tree 0 twice"),
        ({"nodes_featureids": [-1, 0, 0]}, "'nodes_featureids' has -1"),
        ({"nodes_values": [0.5]}, "'nodes_values' has 1 elements, but needs 3"),
        ({"nodes_missing_value_tracks_true": [1]}, "has 1 elements, but needs 3"),
        ({"nodes_modes": None}, "'nodes_modes' has 0 elements"),
        ({"nodes_modes": ["BRANCH_ODD", "LEAF", "LEAF"]}, "unknown mode 'BRANCH_ODD'"),
        ({"nodes_nodeids": None}, "has no tree"),
        ({"target_ids": [0, 1]}, "'target_ids' has 1, which is not from 0 to 0"),
        ({"target_nodeids": [1, 2**40]}, "'target_nodeids' names node"),
        ({"target_weights": [1.0]}, "'target_weights' has 1 elements"),
        ({"base_values": [1.0, 2.0]}, "2 base values for 1 targets"),
        ({"nodes_values_as_tensor": numpy_helper.from_array(np.zeros(3))}, "cannot have both"),
        ({"n_targets": 0}, "must be positive"),
    ],
)
def test_a_malformed_regressor_is_refused_at_load(change, message):
    model = ml_model("TreeEnsembleRegressor", X, version=3, **by_ids([TREE], "target") | {"n_targets": 1} | change)
    with pytest.raises((ferrule.InvalidModelError, ferrule.UnsupportedError), match=message):
        open_session(model, backends=["cpu"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_trueleafs": [0], "nodes_truenodeids": [0]}, "has a cycle"),
        ({"nodes_truenodeids": [2]}, "'nodes_truenodeids' has 2, which is not from 0 to 1"),
        ({"tree_roots": [1]}, "'tree_roots' has 1"),
        ({"leaf_targetids": [0, -1]}, "'leaf_targetids' has -1"),
        ({"nodes_modes": numpy_helper.from_array(np.uint8([6]))}, "too few sets"),
        ({"membership_values": numpy_helper.from_array(np.float32([1, np.nan]))}, "too many sets"),
        ({"leaf_weights": numpy_helper.from_array(np.int64([1, 2]))}, "must hold floats"),
    ],
)
def test_a_malformed_tree_ensemble_is_refused_at_load(change, message):
    model = ml_model("TreeEnsemble", X, version=5, n_targets=1, **by_positions([TREE], np.float32) | change)
    with pytest.raises(ferrule.InvalidModelError, match=message):
        open_session(model, backends=["cpu"])


def test_too_few_features_are_an_error():
    attributes = by_ids([TREE], "target") | {"nodes_featureids": [4, 0, 0], "n_targets": 1}
    with pytest.raises(ferrule.InvalidArgumentError, match="read feature 4, but a sample has only 1"):
        open_session(ml_model("TreeEnsembleRegressor", X, **attributes)).run(None, {"x": X})
