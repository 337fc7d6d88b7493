"""The plug-in for ONNX Runtime takes nodes of ai.onnx.ml, but none on which the host's answer is another."""

import numpy as np
import pytest
from ml_support import assert_same_arrays, ml_model
from plugin_host import groups, open_alone, open_hosted
from random_forests import by_ids, grow, samples

RNG = np.random.default_rng(0)
X = samples(RNG, 200, np.float32)


def classifier(classes, voted, low, **attributes):
    trees = [grow(RNG, 20, lambda: {each: RNG.uniform(low, 0.3) for each in voted}) for _ in range(4)]
    attributes |= by_ids(trees, "class") | {"classlabels_int64s": [5, 7, 9][:classes]}
    return ml_model("TreeEnsembleClassifier", (np.float32, ["n", 5]), "label scores", **attributes)


def regressor(votes):
    """The first leaf has that many votes, which are far apart in the lists."""
    attributes = by_ids([grow(RNG, 3, lambda: {0: RNG.uniform(1, 2)}) for _ in range(4)], "target")
    for name in "target_treeids", "target_nodeids", "target_ids", "target_weights":
        attributes[name] = [*attributes[name], *attributes[name][:1] * (votes - 1)]
    return ml_model("TreeEnsembleRegressor", (np.float32, ["n", 5]), n_targets=1, **attributes)


CASES = {
    "a regressor": (regressor(1), True),
    "two votes in a regressor's leaf": (regressor(2), False),
    "three classes": (classifier(3, [0, 1, 2], -0.3, post_transform="SOFTMAX"), True),
    "a forest's probability": (classifier(2, [0], 0), True),
    "a boosted logit": (classifier(2, [0], -0.3, post_transform="LOGISTIC", base_values=[0.1]), True),
    "a logit that is never negative": (classifier(2, [0], 0, post_transform="LOGISTIC"), False),
    "votes for both classes": (classifier(2, [0, 1], 0), False),
    "two base values": (classifier(2, [0], -0.3, base_values=[0.1, 0.2]), False),
    "one class": (classifier(1, [0], 0), False),
    "a scaler": (ml_model("Scaler", (np.float32, ["n", 5]), offset=[1.0] * 5, scale=[2.0] * 5), True),
    "too few imputed values": (ml_model("Imputer", (np.float32, ["n", 5]), imputed_value_floats=[1.0, 2.0]), False),
    "a NaN key": (ml_model("LabelEncoder", X, version=2, keys_floats=[np.nan], values_int64s=[3]), False),
}


@pytest.mark.parametrize("case", CASES)
def test_the_hosts_answer_is_kept(case):
    model, is_taken = CASES[case]
    session = open_hosted(model, min_segment_size=1)
    assert_same_arrays(session.run(None, {"x": X}), open_alone(model).run(None, {"x": X}), 1e-6)
    assert groups(session) == ([[model.graph.node[0].op_type]] if is_taken else [])
