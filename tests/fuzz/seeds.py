"""Writes each fuzzer's seeds into a folder of its own: ONNX's test cases, random graphs, and NumPy's files."""

import io
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
from onnx import numpy_helper

TESTS = Path(__file__).parents[1]
sys.path.insert(0, str(TESTS / "python"))

from onnx_cases import CASE_COUNTS, load_suite, with_constant_inputs  # noqa: E402
from random_graphs import random_graph  # noqa: E402
from small_models import convolutional_model, transformer_model  # noqa: E402

MAX_BYTES = 12_000
ARRAYS = [
    np.arange(6, dtype=">f4").reshape(2, 3),
    np.asfortranarray(np.arange(24).reshape(2, 3, 4)),
    np.array(["a", "bcé"]),
    np.array([b"a", b"bc"]),
    np.array(True),
    np.zeros((0, 2), np.complex64),
    np.ones(3, ml_dtypes.bfloat16),
]


def models():
    for suite in CASE_COUNTS:
        for case, model, inputs, _ in load_suite(suite):
            if "expanded" not in case.name:
                yield model
                yield with_constant_inputs(model, inputs)[0]
    for seed in range(300):
        yield random_graph(seed).model()


def saved(save, *arguments, **keywords):
    file = io.BytesIO()
    save(file, *arguments, **keywords)
    return file.getvalue()


def main(folder):
    medley = (TESTS / "c/data/medley.onnx").read_bytes()
    small = [medley, *{data: None for model in models() if len(data := model.SerializeToString()) < MAX_BYTES}]
    archives = [saved(save, a=array, b=ARRAYS[0]) for array in ARRAYS for save in (np.savez, np.savez_compressed)]
    seeds = {
        "run": small,
        "onnx": small[::4] + [numpy_helper.from_array(array).SerializeToString() for array in ARRAYS[1:3]],
        "arrays": [saved(np.save, array) for array in ARRAYS] + archives,
        "bundle": [medley, *(build()[0].SerializeToString() for build in (convolutional_model, transformer_model))],
        "cache": [],
    }
    for name, contents in seeds.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for index, data in enumerate(contents):
            (folder / name / f"{index}{'.onnx' * (name == 'bundle')}").write_bytes(data)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
