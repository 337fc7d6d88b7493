"""Exports the benchmark models: real architectures with seeded weights, which time as trained ones do.

Each becomes FOLDER/NAME/model.onnx, with the timed request in inputs.npz and one of another shape in other.npz.
"""

import argparse
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
import transformers
from torch import Tensor, nn

Request = dict[str, Tensor]
Exported = tuple[nn.Module, Request]  # the network that was written, and its timed request


class Call(nn.Module):  # type: ignore[misc, unused-ignore]
    """A model behind a function of positional tensors, which is what the exporters want."""

    def __init__(self, model: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *tensors: Tensor) -> Any:
        return self.call(self.model, *tensors)


def first_output(model: nn.Module, *tensors: Tensor) -> Any:
    return model(*tensors)[0]


def write(folder: Path, model: nn.Module, timed: Request, other: Request, dynamo: bool = False) -> Exported:
    """Axes on which the two requests differ are left dynamic."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # or the exporter would drop biases that are still zero
                parameter.add_(torch.randn_like(parameter), alpha=0.02)
        axes = {
            name: {i: f"axis_{i}" for i, size in enumerate(tensor.shape) if size != other[name].shape[i]}
            for name, tensor in timed.items()
        }
        options: dict[str, Any] = {"opset_version": 17, "dynamic_axes": axes}
        if dynamo:
            options = {"dynamic_shapes": (tuple(axes.values()),), "verbose": False}
        path = str(folder / "model.onnx")
        torch.onnx.export(model.eval(), tuple(other.values()), path, input_names=list(timed), dynamo=dynamo, **options)
    for file, request in ("other.npz", other), ("inputs.npz", timed):
        arrays: dict[str, Any] = {name: tensor.numpy() for name, tensor in request.items()}
        np.savez(folder / file, **arrays)
    return model, timed


def write_batched(folder: Path, model: nn.Module, shape: Sequence[int], dynamo: bool = False) -> Exported:
    return write(folder, model, {"x": torch.randn(1, *shape)}, {"x": torch.randn(2, *shape)}, dynamo)


def perceptron(folder: Path) -> Exported:
    return write_batched(
        folder, nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10), nn.Softmax(1)), [784]
    )


def recurrent(folder: Path) -> Exported:
    model = Call(nn.LSTM(input_size=64, hidden_size=128, num_layers=2, bidirectional=True), first_output)
    return write(folder, model, {"x": torch.randn(100, 1, 64)}, {"x": torch.randn(37, 1, 64)})


def make_classifier(architecture: str) -> nn.Module:
    model = torchvision.models.get_model(architecture)
    norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    with torch.no_grad():
        for norm in norms:  # statistics from one batch keep the activations near unit size
            norm.momentum = None
            norm.weight.fill_(0.5)
            norm.bias.normal_(std=0.3)
        model.train()(torch.randn(4, 3, 224, 224))
    return model


def convolutional(architecture: str, folder: Path) -> Exported:
    return write_batched(folder, make_classifier(architecture), [3, 224, 224])


def make_text_encoder(width: int, layers: int) -> nn.Module:
    config = transformers.BertConfig(hidden_size=width, num_hidden_layers=layers, intermediate_size=4 * width)
    return Call(transformers.BertModel(config), first_output)


def text_encoder(width: int, layers: int, batch: int, length: int, folder: Path) -> Exported:
    def padded(rows: int, tokens: int) -> Request:
        mask = torch.ones(rows, tokens, dtype=torch.int64)
        mask[-1, -max(1, tokens // 8) :] = 0
        return {"input_ids": torch.randint(1000, 20000, (rows, tokens)), "attention_mask": mask}

    model = make_text_encoder(width, layers)
    return write(folder, model, padded(batch, length), padded(batch + 1, length - 3), dynamo=True)


def vision_transformer(folder: Path) -> Exported:
    config = transformers.ViTConfig(hidden_size=384, intermediate_size=1536, num_attention_heads=6)
    return write_batched(folder, Call(transformers.ViTModel(config), first_output), [3, 224, 224], dynamo=True)


def speech_encoder(folder: Path) -> Exported:
    encoder = transformers.WhisperModel(transformers.WhisperConfig()).get_encoder()
    return write_batched(folder, Call(encoder, first_output), [80, 3000], dynamo=True)


def decode_one_token(model: nn.Module, token: Tensor, *past: Tensor) -> list[Tensor]:
    cache = transformers.DynamicCache()
    for index in range(0, len(past), 2):
        cache.layers.append(layer := transformers.cache_utils.DynamicLayer())
        layer.is_initialized, layer.keys, layer.values = True, past[index], past[index + 1]
    outputs = [model(token, past_key_values=cache, use_cache=True).logits]
    for layer in cache.layers:
        outputs += [layer.keys, layer.values]
    return outputs


def text_decoder(folder: Path) -> Exported:
    def after(tokens: int) -> Request:
        past = {f"past_{kind}_{i}": torch.randn(1, 12, tokens, 64) for i in range(6) for kind in ("key", "value")}
        return {"input_ids": torch.randint(1000, 20000, (1, 1)), **past}

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
    return write(folder, Call(model, decode_one_token), after(128), after(90))


MODELS: dict[str, Callable[[Path], Exported]] = {
    "mlp": perceptron,
    "lstm": recurrent,
    "mobilenet_v3": partial(convolutional, "mobilenet_v3_large"),
    "resnet50": partial(convolutional, "resnet50"),
    "minilm_1x16": partial(text_encoder, 384, 6, 1, 16),
    "minilm_8x128": partial(text_encoder, 384, 6, 8, 128),
    "bert_1x128": partial(text_encoder, 768, 12, 1, 128),
    "vit_small": vision_transformer,
    "whisper_tiny_encoder": speech_encoder,
    "distilgpt2_decode": text_decoder,
}


def export_afresh(folder: Path, name: str) -> Exported:
    """Any other name is taken as one of torchvision's classifiers."""
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    make = MODELS[name] if name in MODELS else partial(convolutional, name)
    with warnings.catch_warnings(action="ignore"):
        return make(folder)


def export(zoo: Path, name: str) -> None:
    if not (zoo / name / "inputs.npz").exists():
        print(f"exporting {name}", flush=True)
        export_afresh(zoo / name, name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(MODELS), help="these, or torchvision classifiers")
    arguments = parser.parse_args()
    for model_name in arguments.names:
        export(arguments.folder, model_name)
