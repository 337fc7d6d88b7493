"""Exports torchvision's detectors, a box head and a warp for detection.py, in the layout that export.py uses."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torchvision
from export import Call, Exported, write, write_batched
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d


def picture(height: int, width: int) -> Tensor:
    """Noise at several scales, so that places differ as they do in a photograph."""
    layers = [
        nn.functional.interpolate(torch.rand(1, 3, cells, cells), (height, width), mode="bilinear")
        for cells in (4, 16, 64)
    ]
    return torch.cat(layers).mean(0).sub(0.5).mul(2).add(0.5).clamp(0, 1)


def detections(model: nn.Module, image: Tensor) -> tuple[Tensor, ...]:
    return tuple(model([image])[0].values())


def freeze_norms(module: nn.Module) -> None:
    """Trained R-CNNs have frozen batch norms, which are exported as a Mul and an Add."""
    for name, child in module.named_children():
        if isinstance(child, nn.BatchNorm2d):
            frozen = FrozenBatchNorm2d(child.num_features, child.eps)
            frozen.load_state_dict(child.state_dict())
            setattr(module, name, frozen)
        freeze_norms(child)


def settle(model: nn.Module) -> None:
    """Rescales seeded weights on one image, so that activations stay near unit size and there are detections."""

    def take_statistics(norm: nn.Module, inputs: tuple[Tensor]) -> None:
        norm.weight.fill_(0.5)
        norm.bias.normal_(std=0.3)
        norm.running_mean.copy_(inputs[0].mean((0, 2, 3)))
        norm.running_var.fill_(inputs[0].var() + 0.01)

    def spread(deviation: float, background: float, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Any:
        hooks.pop(layer).remove()  # a head is shared by several levels
        axes = [axis for axis in range(output.ndim) if axis != 1]
        mean = output.mean(axes, keepdim=True)
        scale = deviation / (output - mean).std()
        layer.weight.mul_(scale)
        layer.bias.sub_(mean.flatten()).mul_(scale)
        layer.bias[0] += background
        return layer(*inputs)

    hooks: dict[nn.Module, Any] = {}
    # For the last layer of each head: the deviation of its outputs, and how much the background class gains.
    heads = {"cls_logits": (2.0, 0.0), "bbox_pred": (0.3, 0.0), "cls_score": (1.5, 9.0), "mask_fcn_logits": (2.0, 0.0)}
    for name, layer in model.named_modules():
        if isinstance(layer, nn.BatchNorm2d):
            hooks[layer] = layer.register_forward_pre_hook(take_statistics)
        elif head := heads.get(name.rpartition(".")[2]):
            hooks[layer] = layer.register_forward_hook(partial(spread, *head))
        elif name.startswith("head.classification_head") and isinstance(layer, nn.Conv2d) and layer.groups == 1:
            hooks[layer] = layer.register_forward_hook(partial(spread, 1.5, 0.0))
    with torch.no_grad():
        model.eval()([picture(480, 640)])
    for hook in hooks.values():
        hook.remove()


def detector(architecture: str, folder: Path, **options: Any) -> Exported:
    model = torchvision.models.get_model(architecture, weights_backbone=None, **options)
    settle(model)
    if "rcnn" in architecture:
        freeze_norms(model)
    return write(folder, Call(model, detections), {"image": picture(480, 640)}, {"image": picture(375, 500)})


def classify_boxes(layers: nn.ModuleList, x: Tensor, corners: Tensor) -> Any:
    low, high = corners[:, :2], corners[:, :2] + corners[:, 2:]
    boxes = torch.cat([torch.zeros_like(low[:, :1]), low, high], 1)
    return layers[1](torchvision.ops.roi_align(layers[0](x), boxes, 7, 0.25, 2))


def box_head(folder: Path) -> Exported:
    """The second stage of an R-CNN, with a light head."""
    head = nn.Sequential(nn.Flatten(), nn.Linear(256 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 91))
    timed, other = ({"x": torch.randn(1, 64, 80, 80), "corners": 160 * torch.rand(boxes, 4)} for boxes in (300, 41))
    return write(folder, Call(nn.ModuleList([nn.Conv2d(64, 256, 1), head]), classify_boxes), timed, other)


def warp(folder: Path) -> Exported:
    """Features that are moved by a predicted flow, as in networks for video."""
    grid = nn.functional.affine_grid(torch.eye(2, 3)[None], [1, 1, 192, 192], align_corners=False)

    def follow_flow(layers: nn.ModuleList, x: Tensor) -> Any:
        features = layers[0](x).relu()
        moved = grid + 0.1 * layers[1](features).permute(0, 2, 3, 1)
        return layers[2](nn.functional.grid_sample(features, moved, align_corners=False))

    layers = nn.ModuleList(nn.Conv2d(*channels, 3, padding=1) for channels in [(3, 64), (64, 2), (64, 3)])
    return write_batched(folder, Call(layers, follow_flow), [3, 192, 192])


MODELS: dict[str, Callable[[Path], Exported]] = {
    "faster_rcnn": partial(detector, "fasterrcnn_resnet50_fpn"),
    "faster_rcnn_mobile": partial(detector, "fasterrcnn_mobilenet_v3_large_320_fpn"),
    "mask_rcnn": partial(detector, "maskrcnn_resnet50_fpn"),
    "ssdlite": partial(detector, "ssdlite320_mobilenet_v3_large"),
    "box_head": box_head,
    "warp": warp,
}


def export(folder: Path, make: Callable[[Path], Exported]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        make(folder)
