"""Exports of scikit-learn, XGBoost and LightGBM give those libraries' own predictions, with no ONNX Runtime."""

import subprocess
import sys

import lightgbm
import numpy as np
import onnxmltools
import pandas as pd
import pytest
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx
from skl2onnx.common.data_types import DictionaryType, StringTensorType
from skl2onnx.common.data_types import FloatTensorType as Floats
from sklearn import ensemble, linear_model, naive_bayes, neighbors, preprocessing, svm, tree
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline

import ferrule

pytestmark = pytest.mark.filterwarnings("ignore")

RNG = np.random.default_rng(0)
X = RNG.standard_normal((450, 6)).astype(np.float32)
TRAIN, TEST = slice(0, 300), slice(300, None)
AMOUNT = np.sin(X[:, 0]) + X[:, 1] * X[:, 2] + 0.1 * RNG.standard_normal(len(X))
LABELS = {"two": (AMOUNT > 0).astype(np.int64), "words": np.array(["low", "médium", "high"])[X[:, :3].argmax(1)]}
# The last column is a category, of more kinds than fit in one word of bits.
HOLED = np.where(RNG.random(X.shape) < 0.1, np.nan, np.c_[X[:, :5], RNG.integers(40, size=len(X))]).astype(np.float32)
HOLED_AMOUNT = AMOUNT + 2 * (np.nan_to_num(HOLED[:, 5]) % 3)


def run(model, feed):
    """Also checks that a single row gets the same answer, and that only Ferrule's own backends ran."""
    session = ferrule.InferenceSession(model, compile_mode="strict")
    outputs = [as_array(output) for output in session.run(None, feed)]
    if all(isinstance(each, np.ndarray) for each in feed.values()):
        for whole, alone in zip(outputs, session.run(None, {n: each[:1] for n, each in feed.items()}), strict=True):
            assert_matches(as_array(alone), whole[:1])
    assert {segment["backend"] for segment in session.report()["segments"]} <= {"cpu", "reference"}
    return outputs


def as_array(output):
    return np.array([list(row.values()) for row in output]) if isinstance(output, list) else output


def assert_matches(got, expected):
    expected = np.asarray(expected).reshape(got.shape)
    if got.dtype.kind == "f":
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4)
    else:
        assert got.tolist() == expected.tolist()


def check_classifier(estimator, model, feed, samples):
    labels, scores = run(model, feed)
    assert_matches(labels, estimator.predict(samples))
    assert_matches(scores, estimator.predict_proba(samples))


# ---- scikit-learn ----

CLASSIFIERS = {
    "tree": lambda: tree.DecisionTreeClassifier(random_state=0),
    "forest": lambda: ensemble.RandomForestClassifier(15, random_state=0),
    "boosting": lambda: ensemble.GradientBoostingClassifier(n_estimators=10, random_state=0),
    "histograms": lambda: ensemble.HistGradientBoostingClassifier(max_iter=10),
    "adaboost": lambda: ensemble.AdaBoostClassifier(n_estimators=5, random_state=0),
    "logistic": lambda: make_pipeline(preprocessing.StandardScaler(), PCA(4), linear_model.LogisticRegression()),
    "svc": lambda: svm.SVC(probability=True, random_state=0),
    "calibrated": lambda: CalibratedClassifierCV(svm.LinearSVC(), cv=2),
    "neighbours": neighbors.KNeighborsClassifier,
    "bayes": naive_bayes.GaussianNB,
    "perceptron": lambda: make_pipeline(preprocessing.Normalizer(), MLPClassifier((8,), max_iter=20, random_state=0)),
}


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_classifier(name, labels):
    estimator = CLASSIFIERS[name]().fit(X[TRAIN], LABELS[labels][TRAIN])
    check_classifier(estimator, to_onnx(estimator, X[:1]), {"X": X[TEST]}, X[TEST])


REGRESSORS = {
    "extra trees": (lambda: ensemble.ExtraTreesRegressor(10, random_state=0), np.float32, None),
    "forest of float64": (lambda: ensemble.RandomForestRegressor(5, random_state=0), np.float64, None),
    "boosting": (lambda: ensemble.GradientBoostingRegressor(n_estimators=20, random_state=0), np.float32, None),
    "ridge": (linear_model.Ridge, np.float32, None),
    "svr": (lambda: svm.SVR(kernel="poly"), np.float32, None),
    "neighbours by CDist": (neighbors.KNeighborsRegressor, np.float32, {"optim": "cdist"}),
}


@pytest.mark.parametrize("name", REGRESSORS)
def test_a_regressor(name):
    make, dtype, options = REGRESSORS[name]
    x = X.astype(dtype)
    estimator = make().fit(x[TRAIN], AMOUNT[TRAIN])
    (got,) = run(to_onnx(estimator, x[:1], options=options), {"X": x[TEST]})
    assert got.dtype == dtype
    assert_matches(got, estimator.predict(x[TEST]))


@pytest.mark.parametrize("estimator", [ensemble.IsolationForest(n_estimators=5, random_state=0), svm.OneClassSVM()])
def test_an_outlier_detector(estimator):
    model = to_onnx(estimator.fit(X[TRAIN]), X[:1], target_opset={"": 18, "ai.onnx.ml": 3})
    labels, scores = run(model, {"X": X[TEST]})
    assert_matches(labels, estimator.predict(X[TEST]))
    assert_matches(scores, estimator.decision_function(X[TEST]))


def test_histogram_boosting_with_missing_values():
    estimator = ensemble.HistGradientBoostingRegressor(max_iter=10).fit(HOLED[TRAIN], HOLED_AMOUNT[TRAIN])
    assert_matches(run(to_onnx(estimator, X[:1]), {"X": HOLED[TEST]})[0], estimator.predict(HOLED[TEST]))


def test_a_table_of_mixed_columns():
    towns = np.array(["Oslo", "Århus", "a town with a long name", "Bern"], object)[X[:, :4].argmax(1)]
    frame = pd.DataFrame({"age": HOLED[:, 0], "pay": X[:, 1], "town": towns, "rooms": RNG.integers(4, size=len(X))})
    frame["grade"] = LABELS["words"].astype(object)
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), preprocessing.StandardScaler()), ["age", "pay"]),
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), ["town", "rooms"]),
        (preprocessing.OrdinalEncoder(), ["grade"]),
        (preprocessing.Binarizer(), ["pay"]),
    )
    pipeline = make_pipeline(columns, linear_model.LogisticRegression()).fit(frame[TRAIN], LABELS["two"][TRAIN])
    frame.loc[TEST.start, "town"] = "unseen"
    feed = {name: frame[TEST][[name]].to_numpy() for name in frame}
    check_classifier(pipeline, to_onnx(pipeline, frame[:1]), feed, frame[TEST])


def test_text():
    words = np.array(["the", "quick", "Brown", "fox", "jumps", "over", "one", "lazy", "dog"])
    texts = np.array([" ".join(RNG.choice(words, RNG.integers(1, 12))) + "." for _ in X], object)
    pipeline = make_pipeline(TfidfVectorizer(ngram_range=(1, 2)), naive_bayes.MultinomialNB())
    pipeline.fit(texts[TRAIN], [int("fox" in text) for text in texts[TRAIN]])
    model = to_onnx(pipeline, initial_types=[("text", StringTensorType([None, 1]))])
    check_classifier(pipeline, model, {"text": texts[TEST, None]}, texts[TEST])


def test_dicts_as_samples():
    rows = [{name: float(value) for name, value in zip("abcdef", row, strict=True) if value > -1} for row in X]
    pipeline = make_pipeline(DictVectorizer(sparse=False), linear_model.Ridge()).fit(rows[TRAIN], AMOUNT[TRAIN])
    model = to_onnx(pipeline, initial_types=[("row", DictionaryType(StringTensorType([1]), Floats([1])))])
    assert_matches(run(model, {"row": rows[-1]})[0], pipeline.predict(rows[-1:]))


# ---- XGBoost and LightGBM, with missing values ----

INPUT = [("X", FloatTensorType([None, 6]))]


def fit_booster(library, kind, target):
    """LightGBM takes the last column as a category."""
    if library == "xgboost":
        estimator = getattr(xgboost, f"XGB{kind}")(n_estimators=10, n_jobs=1).fit(HOLED[TRAIN], target[TRAIN])
        return estimator, onnxmltools.convert_xgboost(estimator, initial_types=INPUT)
    small_data = {"min_child_samples": 3, "min_data_per_group": 3, "cat_smooth": 1, "verbose": -1, "n_jobs": 1}
    estimator = getattr(lightgbm, f"LGBM{kind}")(n_estimators=10, **small_data)
    estimator.fit(HOLED[TRAIN], target[TRAIN], categorical_feature=[5])
    model = onnxmltools.convert_lightgbm(estimator, initial_types=INPUT)
    assert b"BRANCH_EQ" in model.SerializeToString()
    return estimator, model


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_a_boosted_classifier(library, classes):
    target = np.digitize(HOLED_AMOUNT, np.quantile(HOLED_AMOUNT, np.arange(1, classes) / classes))
    check_classifier(*fit_booster(library, "Classifier", target), {"X": HOLED[TEST]}, HOLED[TEST])


def test_a_booster_with_no_negative_leaf():
    """Its one leaf is a logit between 0 and 0.5, for which ONNX Runtime picks the less likely label."""
    estimator = lightgbm.LGBMClassifier(n_estimators=2, min_child_samples=500, verbose=-1, n_jobs=1)
    estimator.fit(X[TRAIN], (np.arange(300) < 170).astype(np.int64))
    check_classifier(estimator, onnxmltools.convert_lightgbm(estimator, initial_types=INPUT), {"X": X[TEST]}, X[TEST])


def test_a_booster_with_a_score_for_each_of_two_classes():
    estimator = xgboost.XGBClassifier(objective="multi:softprob", num_class=2, n_estimators=4, n_jobs=1)
    expected = estimator.fit(X[TRAIN], LABELS["two"][TRAIN]).predict_proba(X[TEST])
    labels, scores = run(onnxmltools.convert_xgboost(estimator, initial_types=INPUT), {"X": X[TEST]})
    assert_matches(scores, expected)
    assert_matches(labels, expected.argmax(1))


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_a_boosted_regressor(library):
    estimator, model = fit_booster(library, "Regressor", HOLED_AMOUNT)
    assert_matches(run(model, {"X": HOLED[TEST]})[0], estimator.predict(HOLED[TEST]))


def test_a_process_that_has_only_ferrule_and_numpy(tmp_path):
    estimator = CLASSIFIERS["forest"]().fit(X[TRAIN], LABELS["words"][TRAIN])
    (tmp_path / "model.onnx").write_bytes(to_onnx(estimator, X[:1]).SerializeToString())
    np.save(tmp_path / "x.npy", X[TEST])
    program = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["onnx", "onnxruntime", "sklearn", "ml_dtypes"]))
        import ferrule, numpy
        session = ferrule.InferenceSession(sys.argv[1] + "/model.onnx")
        print(*session.run(None, {"X": numpy.load(sys.argv[1] + "/x.npy")})[0])
        assert "onnxruntime" not in open("/proc/self/maps").read()
    """
    printed = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True, check=True)
    assert printed.stdout.split() == estimator.predict(X[TEST]).tolist()
