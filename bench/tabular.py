"""Models of scikit-learn, XGBoost and LightGBM against ONNX Runtime, on a batch and on one row.

`first` is the time from the model's path to its first answer. Models are trained on made-up data the first time. It
fails if an answer differs, or if ONNX Runtime ran any part for Ferrule.
"""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from contest import Contestant, contest

ROWS, FEATURES, TOLERANCE = 1000, 30, 1e-4


def estimators() -> dict[str, tuple[Callable[[], Any], int, int]]:
    """For each name, a maker, the number of classes (0 for a regressor), and the number of rows to train on."""
    from lightgbm import LGBMClassifier
    from sklearn import ensemble, linear_model, neighbors, preprocessing, svm
    from sklearn.pipeline import make_pipeline
    from xgboost import XGBClassifier

    return {
        "forest": (lambda: ensemble.RandomForestRegressor(100, max_depth=10, max_features=0.3), 0, 4000),
        "deep_forest": (lambda: ensemble.ExtraTreesClassifier(100), 10, 4000),
        "stumps": (lambda: ensemble.GradientBoostingRegressor(n_estimators=300, max_features=0.2), 0, 1000),
        "xgboost": (lambda: XGBClassifier(n_estimators=300, learning_rate=0.05, n_jobs=1), 2, 4000),
        "lightgbm": (lambda: LGBMClassifier(n_estimators=40, verbose=-1, n_jobs=1), 5, 4000),
        "logistic": (lambda: make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression()), 5, 1000),
        "svc": (lambda: svm.SVC(probability=True), 3, 1000),
        "neighbours": (neighbors.KNeighborsClassifier, 3, 1000),
    }


def export(name: str, folder: Path) -> None:
    """Writes one folder for the batch, and one for a single row."""
    import onnxmltools
    import skl2onnx
    from onnxmltools.convert.common.data_types import FloatTensorType

    make, classes, rows = estimators()[name]
    np.random.seed(0)  # the estimators draw from NumPy's global generator
    x = np.random.default_rng(0).standard_normal((rows + ROWS, FEATURES), np.float32)
    amount = np.sin(x[:rows]).sum(1)
    target = np.digitize(amount, np.quantile(amount, np.arange(1, classes) / classes)) if classes else amount
    estimator = make().fit(x[:rows], target)
    types = [("X", FloatTensorType([None, FEATURES]))]
    if name == "xgboost":
        model = onnxmltools.convert_xgboost(estimator, initial_types=types)
    elif name == "lightgbm":
        model = onnxmltools.convert_lightgbm(estimator, initial_types=types, zipmap=False)
        model.graph.output[0].type.tensor_type.shape.dim[0].Clear()  # it says 1, so ONNX Runtime would warn in each run
    else:
        model = skl2onnx.to_onnx(estimator, x[:1], options={"zipmap": False} if classes else None)
    for count in 1, ROWS:
        (folder / str(count)).mkdir(parents=True, exist_ok=True)
        (folder / str(count) / "model.onnx").write_bytes(model.SerializeToString())
        np.savez(folder / str(count) / "other.npz", X=x[:7])
        np.savez(folder / str(count) / "inputs.npz", X=x[rows : rows + count])


def compare(folder: Path, threads: int, rounds: int) -> bool:
    """Prints a row, and says whether the answers were right and Ferrule's own."""
    contestants = {runtime: Contestant(runtime) for runtime in ("ferrule", "onnxruntime")}
    ours, theirs = contest(contestants, folder, threads, rounds).values()
    error = ours.error(theirs)
    print(
        f"{folder.parent.name:14}{folder.name:>6}{1e3 * ours.milliseconds():11.1f}{1e3 * theirs.milliseconds():11.1f}"
        f"{ours.speed_up(theirs):9.2f}{1e3 * ours.first_seconds:10.1f}{1e3 * theirs.first_seconds:10.1f}{error:9.0e}",
        flush=True,
    )
    return error <= TOLERANCE and all(segment["backend"] != "onnxruntime" for segment in ours.facts["segments"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--folder", type=Path, default=Path(__file__).parents[1] / "build" / "tabular")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    names = args.names or list(estimators())
    for name in names:
        if not (args.folder / name / str(ROWS) / "inputs.npz").exists():
            export(name, args.folder / name)
    print(f"{'model':14}{'rows':>6}{'us':>11}{'ORT us':>11}{'speed-up':>9}{'first ms':>10}{'ORT':>10}{'error':>9}")
    folders = [args.folder / name / str(rows) for name in names for rows in (ROWS, 1)]
    if wrong := [f"{each.parent.name}/{each.name}" for each in folders if not compare(each, args.threads, args.rounds)]:
        sys.exit(f"wrong answers, or help from ONNX Runtime: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
