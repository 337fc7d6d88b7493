"""The trained models. Each is downloaded or exported once, into the folder that FERRULE_MODELS_DIR names.

python tests/models/catalogue.py [NAME ...]    makes them ahead of time
"""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

MODELS_DIR = Path(os.environ.get("FERRULE_MODELS_DIR") or Path(__file__).parents[2] / "build" / "models").resolve()
FEED_FILES = ("inputs.npz", "other.npz")  # as the benchmarks name them


@dataclass
class Model:
    maker: str  # a function in makers.py
    arguments: tuple = ()
    original: str | None = None  # of a quantised or float16 model
    quantised: bool = False


MODELS = {
    "minilm": Model("minilm", ("onnx/model.onnx",)),
    "minilm-fused": Model("fused", ("minilm",)),
    "minilm-quantised": Model("minilm", ("onnx/model_quantized.onnx",), "minilm", quantised=True),
    "minilm-float16": Model("float16", ("minilm",), "minilm"),
    "piper": Model("piper"),
    "silero-vad": Model("silero", ("silero_vad.onnx", (16000, 8000))),
    "silero-vad-16k": Model("silero", ("silero_vad_16k_op15.onnx", (16000, 16000))),
    "silero-vad-sequence": Model("silero_sequence"),
    "magika": Model("magika"),
    "rapidocr-detect": Model("rapidocr", ("PP-OCRv6_det_small.onnx", (1, 480, 640), (2, 160, 224))),
    "rapidocr-orient": Model("rapidocr", ("ch_ppocr_mobile_v2.0_cls_mobile.onnx", (1, 48, 192), (2, 48, 192))),
    "rapidocr-read": Model("rapidocr", ("PP-OCRv6_rec_small.onnx", (1, 48, 320), (2, 48, 500))),
    "resnet18": Model("torch_export", ("resnet18", "torchscript")),
    "resnet18-qdq": Model("quantised", ("resnet18", "QDQ"), "resnet18", quantised=True),
    "resnet18-qlinear": Model("quantised", ("resnet18", "QOperator"), "resnet18", quantised=True),
    "distilgpt2": Model("torch_export", ("distilgpt2", "torchscript")),
    "keras-mobilenet": Model("keras"),
} | {
    f"{name.replace('_', '-')}-{exporter}": Model("torch_export", (name, exporter))
    for exporter in ("torchscript", "dynamo")
    for name in ("bert", "t5_encoder", "t5_decoder", "whisper_encoder", "whisper_decoder", "wav2vec2", "vit", "detr")
}
# Those that CI runs, as `pytest -m small`.
SMALL = ("minilm", "minilm-quantised", "resnet18", "resnet18-qdq", "resnet18-qlinear", "silero-vad")


def make(name):
    import makers

    partial = MODELS_DIR / f"{name}.partial"
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    feeds = getattr(makers, MODELS[name].maker)(partial / "model.onnx", *MODELS[name].arguments)
    for file, feed in zip(FEED_FILES, feeds, strict=True):
        np.savez(partial / file, **{key: np.array(value, order="C") for key, value in feed.items()})
    partial.rename(MODELS_DIR / name)


def fetch(name):
    """The model's path and its feeds. An export runs in a process of its own, which gives its memory back."""
    folder = MODELS_DIR / name
    if not folder.exists():
        subprocess.run([sys.executable, __file__, name], check=True)
    return folder / "model.onnx", [dict(np.load(folder / file)) for file in FEED_FILES]


if __name__ == "__main__":
    for each in sys.argv[1:] or MODELS:
        if not (MODELS_DIR / each).exists():
            make(each)
