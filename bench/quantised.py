"""Times quantised models beside OpenVINO, and ONNX Runtime in its exact mode and by default.

Without VNNI, 8-bit sums can saturate by default. With it they cannot, and the exact mode is only slower.

The models are made from the float32 ones by ONNX Runtime's own quantisers, and kept beside them. `Error` is the
relative distance from the float32 model's answer.
"""

import argparse
import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
from contest import Contestant, Feed, Result, contest


def dynamic(source: Path, target: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(without_hints(source), target)


def static(source: Path, target: Path) -> None:
    from onnxruntime.quantization import quantize_static

    class Samples:
        feeds = iter([dict(np.load(source.with_name("inputs.npz")))])

        def get_next(self) -> Feed | None:
            return next(self.feeds, None)

    quantize_static(source, target, Samples(), per_channel=True)


def four_bits(source: Path, target: Path) -> None:
    import onnx
    from onnx import helper, numpy_helper
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model = onnx.load(source)
    matrices = {weight.name: numpy_helper.to_array(weight).ndim == 2 for weight in model.graph.initializer}
    nodes = []
    for node in model.graph.node:  # the quantiser passes over Gemm
        transposed = any(attribute.name.startswith("trans") and attribute.i for attribute in node.attribute)
        if node.op_type == "Gemm" and matrices.get(node.input[1]) and not transposed:
            nodes.append(helper.make_node("MatMul", node.input[:2], [f"{node.name}/product"], node.name))
            nodes.append(helper.make_node("Add", [f"{node.name}/product", node.input[2]], node.output))
        else:
            nodes.append(node)
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    quantiser = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True)
    quantiser.process()
    quantiser.model.save_model_to_file(str(target))


def without_hints(source: Path) -> object:
    """The quantiser's shape inference trips over the inner shapes that PyTorch's exporter declares."""
    import onnx

    model = onnx.load(source)
    model.graph.ClearField("value_info")
    return model


FORMS: list[tuple[str, str, Callable[[Path, Path], None]]] = [
    ("minilm_1x16", "dynamic int8", dynamic),
    ("minilm_8x128", "dynamic int8", dynamic),
    ("resnet50", "QDQ int8", static),
    ("mobilenet_v3", "QDQ int8", static),
    ("distilgpt2_decode", "4-bit MatMulNBits", four_bits),
]


def quantised_folder(original: Path, quantise: Callable[[Path, Path], None]) -> Path:
    folder = original.parent.with_name(f"{original.parent.name}-quantised") / original.name
    if not (folder / "inputs.npz").exists():
        folder.mkdir(parents=True, exist_ok=True)
        quantise(original / "model.onnx", folder / "model.onnx")
        for name in "other.npz", "inputs.npz":
            shutil.copyfile(original / name, folder / name)
    return folder


def float_answers(original: Path) -> Result:
    feed = dict(np.load(original / "inputs.npz"))
    return Result(0, 0, Contestant("onnxruntime").open(original / "model.onnx", 1, feed).run(feed), {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoo", type=Path, help="a folder that export.py filled")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    contestants = {
        "ferrule": Contestant("ferrule", {"backends": ["cpu"]}),
        "exact": Contestant("onnxruntime", {"session.x64quantprecision": "1"}),
        "onnxruntime": Contestant("onnxruntime"),
        "openvino": Contestant("openvino", static=True),
    }
    print(
        "| Model | Form | Ferrule ms | Over ONNX Runtime, exact | Over ONNX Runtime | Over OpenVINO "
        "| Error (ONNX Runtime, exact) |\n|---|---|--:|--:|--:|--:|--:|"
    )
    for name, form, quantise in FORMS:
        if args.names and name not in args.names:
            continue
        folder = quantised_folder(args.zoo / name, quantise)
        ours, *peers = contest(contestants, folder, args.threads, args.rounds).values()
        exact = float_answers(args.zoo / name)
        times = " | ".join([f"{ours.milliseconds():.3g}", *(f"{ours.speed_up(peer):.2f}x" for peer in peers)])
        print(f"| {name} | {form} | {times} | {ours.error(exact):.1e} ({peers[0].error(exact):.1e}) |", flush=True)


if __name__ == "__main__":
    main()
