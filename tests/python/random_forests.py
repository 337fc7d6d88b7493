"""Random tree ensembles, written as the attributes of either form of ai.onnx.ml's operators."""

from dataclasses import dataclass, field

import numpy as np
from onnx import numpy_helper

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER"]
FEATURES = 5


@dataclass(eq=False)
class Node:
    """A leaf has no children. A branch has the one for a failed test, then the one for a passed test."""

    children: list = field(default_factory=list)
    votes: dict = field(default_factory=dict)
    mode: str = "LEAF"
    feature: int = 0
    values: tuple = (0.0,)
    missing: bool = False


def grid(rng, size=None, span=40):
    """Few enough numbers that features often equal thresholds."""
    return rng.integers(-span, span, size) / 4


def samples(rng, rows, dtype):
    x = grid(rng, (rows, FEATURES))
    if np.dtype(dtype).kind == "f":
        odd = rng.choice([np.nan, np.inf, -np.inf, -0.0, 1e-40, 1 + 1e-12, 1 - 1e-12], x.shape)
        x = np.where(rng.random(x.shape) < 0.15, odd, x)
    return x.astype(dtype)


def grow(rng, leaves, vote, modes=MODES[:1]):
    """A tree of any balance. `vote` makes a leaf's dict from targets to weights."""
    root = Node(votes=vote())
    tips = [root]
    for _ in range(leaves - 1):
        node = tips.pop(-1 if rng.random() < 0.3 else rng.integers(len(tips)))
        node.children = [Node(votes=vote()), Node(votes=vote())]
        node.mode, node.feature, node.missing = str(rng.choice(modes)), int(rng.integers(FEATURES)), rng.random() < 0.5
        node.values = tuple(np.unique(grid(rng, 30 if node.mode == "BRANCH_MEMBER" else 1)))
        node.votes = {}
        tips += node.children
    return root


def nodes_of(root):
    """Each node once, the root first."""
    found, stack = {}, [root]
    while stack:
        if (node := stack.pop()) not in found:
            found[node] = len(found)
            stack += node.children
    return found


def spell_sets_as_chains(root):
    """As converters do for the older operators: tests for equality, which share the child for a match."""
    for node in nodes_of(root):
        if node.mode == "BRANCH_MEMBER":
            for value in node.values[1:]:
                node.children[0] = Node(list(node.children), {}, "BRANCH_EQ", node.feature, (value,), node.missing)
            node.mode, node.values = "BRANCH_EQ", node.values[:1]
    return root


def by_ids(trees, prefix, dtype=None):
    """Attributes for TreeEnsembleRegressor ("target") or TreeEnsembleClassifier ("class"); with tensors of `dtype`."""
    numbered = [nodes_of(spell_sets_as_chains(root)) for root in trees]
    rows = [(tree, ids, node) for tree, ids in enumerate(numbered) for node in ids]
    votes = [(tree, ids[node], *vote) for tree, ids, node in rows for vote in node.votes.items()]
    attributes = {
        "nodes_treeids": [tree for tree, _, _ in rows],
        "nodes_nodeids": [ids[node] for _, ids, node in rows],
        "nodes_modes": [node.mode for _, _, node in rows],
        "nodes_featureids": [node.feature for _, _, node in rows],
        "nodes_values": [float(node.values[0]) for _, _, node in rows],
        "nodes_missing_value_tracks_true": [int(node.missing) for _, _, node in rows],
        "nodes_falsenodeids": [ids[node.children[0]] if node.children else 0 for _, ids, node in rows],
        "nodes_truenodeids": [ids[node.children[1]] if node.children else 0 for _, ids, node in rows],
    }
    for name, column in zip(["treeids", "nodeids", "ids", "weights"], zip(*votes, strict=True), strict=True):
        attributes[f"{prefix}_{name}"] = list(column)
    for name in ("nodes_values", f"{prefix}_weights") if dtype else ():
        attributes[f"{name}_as_tensor"] = numpy_helper.from_array(np.array(attributes.pop(name), dtype))
    return attributes


def by_positions(trees, dtype):
    """Attributes for TreeEnsemble. Every leaf must have one vote, and no tree be only a leaf."""
    nodes = list(dict.fromkeys(node for root in trees for node in nodes_of(root)))
    branches, leaves = [node for node in nodes if node.children], [node for node in nodes if not node.children]
    place = {node: i for group in (branches, leaves) for i, node in enumerate(group)}
    members = [value for node in branches if node.mode == "BRANCH_MEMBER" for value in (*node.values, np.nan)]
    attributes = {
        "tree_roots": [place[root] for root in trees],
        "nodes_modes": numpy_helper.from_array(np.uint8([MODES.index(node.mode) for node in branches])),
        "nodes_featureids": [node.feature for node in branches],
        "nodes_splits": numpy_helper.from_array(np.array([node.values[0] for node in branches], dtype)),
        "nodes_missing_value_tracks_true": [int(node.missing) for node in branches],
        "leaf_targetids": [target for node in leaves for target in node.votes],
        "leaf_weights": numpy_helper.from_array(np.array([w for node in leaves for w in node.votes.values()], dtype)),
        "membership_values": numpy_helper.from_array(np.array(members, dtype)) if members else None,
    }
    for side, name in enumerate(["false", "true"]):
        attributes[f"nodes_{name}nodeids"] = [place[node.children[side]] for node in branches]
        attributes[f"nodes_{name}leafs"] = [int(not node.children[side].children) for node in branches]
    return attributes


def leaf_of(node, sample):
    """The standard's meaning, in Python's own numbers."""
    while node.children:
        x, limit = float(sample[node.feature]), float(node.values[0])
        tests = [x <= limit, x < limit, x >= limit, x > limit, x == limit, x != limit, x in node.values]
        node = node.children[bool(tests[MODES.index(node.mode)] or (node.missing and np.isnan(x)))]
    return node
