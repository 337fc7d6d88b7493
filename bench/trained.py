"""Exports trained models, with real inputs and the peers' own int8 versions.

Each becomes FOLDER/NAME/model.onnx. Builds and quantisers get the inputs in samples/, and errors are measured on those
in unseen/, which come from other documents and other photographs. The timed request, inputs.npz, is one of the unseen.
"""

import argparse
import logging
import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from contest import Feed, feeds_in
from PIL import Image

os.environ["NNCF_CI"] = "1"  # its switch for usage reporting

COUNTS = {"samples": 32, "unseen": 16}
# Photographs that come with scikit-image.
PHOTOGRAPHS = {
    "samples": "astronaut.png coffee.png motorcycle_left.png camera.png hubble_deep_field.jpg grass.png coins.png",
    "unseen": "chelsea.png rocket.jpg ihc.png brick.png",
}
TOKENS, PIXELS = 128, 224


def passages(repository: str, batch: int, part: str) -> Iterator[Feed]:
    """Python's own manual, in passages of up to 128 tokens. Every other topic is unseen."""
    from transformers import AutoTokenizer

    tokeniser, random = AutoTokenizer.from_pretrained(repository), np.random.default_rng(0)
    documents = [words for name in sorted(topics)[part == "unseen" :: 2] if len(words := topics[name].split()) > 100]
    while True:
        texts = []
        for words in (documents[i] for i in random.integers(len(documents), size=batch)):
            start = random.integers(len(words) - 100)
            texts.append(" ".join(words[start : start + random.integers(60, 100)]))
        tokens = tokeniser(texts, padding="max_length", truncation=True, max_length=TOKENS, return_tensors="np")
        yield {name: tokens[name] for name in ("input_ids", "attention_mask")}


def crops(mean: list[float], deviation: list[float], part: str) -> Iterator[Feed]:
    pictures = [Image.open(str(files("skimage") / "data" / name)).convert("RGB") for name in PHOTOGRAPHS[part].split()]
    random = np.random.default_rng(0)
    while True:
        for picture in pictures:
            side = int(min(picture.size) * random.uniform(0.5, 1))
            left, top = (int(random.integers(size - side + 1)) for size in picture.size)
            pixels = np.asarray(picture.resize((PIXELS, PIXELS), box=(left, top, left + side, top + side))) / 255
            yield {"x": np.ascontiguousarray(((pixels - mean) / deviation).transpose(2, 0, 1)[None], np.float32)}


@dataclass
class Trained:
    repository: str
    loader: str  # a class of `transformers`
    inputs: Callable[[str], Iterator[Feed]]
    is_transformer: bool = True


def text_model(repository: str, batch: int) -> Trained:
    return Trained(repository, "AutoModel", partial(passages, repository, batch))


def image_model(repository: str, mean: list[float], deviation: list[float], is_transformer: bool) -> Trained:
    return Trained(repository, "AutoModelForImageClassification", partial(crops, mean, deviation), is_transformer)


MODELS = {
    "minilm": text_model("sentence-transformers/all-MiniLM-L6-v2", 8),
    "resnet50": image_model("microsoft/resnet-50", [0.485, 0.456, 0.406], [0.229, 0.224, 0.225], False),
    "bert": text_model("google-bert/bert-base-uncased", 1),
    "vit": image_model("google/vit-base-patch16-224", [0.5] * 3, [0.5] * 3, True),
}


def export(trained: Trained, folder: Path) -> None:
    """The output is a text model's last hidden state, or a classifier's logits."""
    import torch
    import transformers
    from export import Call, first_output

    for part, count in COUNTS.items():
        (folder / part).mkdir(parents=True, exist_ok=True)
        for index, feed in zip(range(count), trained.inputs(part), strict=False):
            arrays: dict[str, Any] = feed
            np.savez(folder / part / f"{index:02}.npz", **arrays)
    model = Call(getattr(transformers, trained.loader).from_pretrained(trained.repository), first_output).eval()
    example = {name: torch.from_numpy(np.concatenate([array, array])) for name, array in feed.items()}
    axes = {name: {0: "batch"} | ({1: "length"} if tensor.ndim == 2 else {}) for name, tensor in example.items()}
    options: dict[str, Any] = {"dynamic_shapes": (tuple(axes.values()),), "external_data": False, "verbose": False}
    if not trained.is_transformer:  # the newer exporter gives these convolutions a bias of the wrong shape
        options = {"dynamo": False, "opset_version": 17, "dynamic_axes": axes}
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model, tuple(example.values()), str(folder / "model.onnx"), input_names=list(example), **options
        )
    shutil.copyfile(folder / "unseen/01.npz", folder / "other.npz")
    shutil.copyfile(folder / "unseen/00.npz", folder / "inputs.npz")


def onnxruntime_dynamic(trained: Trained, folder: Path, target: Path) -> None:
    from onnxruntime.quantization import QuantType, quantize_dynamic
    from quantised import without_hints

    # A quantised embedding table would cost accuracy for no speed.
    model = without_hints(folder / "model.onnx")
    quantize_dynamic(model, target, ["MatMul", "Gemm"], per_channel=True, weight_type=QuantType.QInt8)


def onnxruntime_static(trained: Trained, folder: Path, target: Path) -> None:
    from onnxruntime.quantization import QuantType, quantize_static
    from quantised import without_hints

    class Samples:
        feeds = iter(feeds_in(folder / "samples"))

        def get_next(self) -> Feed | None:
            return next(self.feeds, None)

    model = without_hints(folder / "model.onnx")
    operators = ["MatMul", "Gemm"] if trained.is_transformer else None  # quantising a mask's fill ruins the scores
    quantize_static(
        model, target, Samples(), op_types_to_quantize=operators, per_channel=True, activation_type=QuantType.QUInt8
    )


def openvino_nncf(trained: Trained, folder: Path, target: Path) -> None:
    import nncf
    import openvino

    samples, kind = feeds_in(folder / "samples"), nncf.ModelType.TRANSFORMER if trained.is_transformer else None
    model = openvino.Core().read_model(folder / "model.onnx")
    quantised = nncf.quantize(model, nncf.Dataset(samples), subset_size=len(samples), model_type=kind)
    openvino.save_model(quantised, target, compress_to_fp16=False)


QUANTISERS = {
    "onnxruntime-dynamic.onnx": onnxruntime_dynamic,
    "onnxruntime-static.onnx": onnxruntime_static,
    "openvino-int8.xml": openvino_nncf,
}


def make(zoo: Path, name: str) -> Path:
    """Makes what is missing. Dynamic quantisation is for transformers only."""
    trained, folder = MODELS[name], zoo / name
    if not (folder / "inputs.npz").exists():
        print(f"exporting {name}", flush=True)
        export(trained, folder)
    logging.disable(logging.WARNING)
    for file, quantise in QUANTISERS.items():
        if not (folder / file).exists() and (trained.is_transformer or quantise is not onnxruntime_dynamic):
            quantise(trained, folder, folder / file)
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    arguments = parser.parse_args()
    for model_name in arguments.names:
        make(arguments.folder, model_name)
