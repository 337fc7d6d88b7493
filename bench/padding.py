"""Times trained encoders on a padded batch of real paragraphs, beside the peers and the same texts one at a time."""

import argparse
import shutil
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from contest import Contestant, Feed, Opened, Outputs, Result, contest, parse_contest
from numpy.typing import NDArray

TEXTS, MOST_TOKENS = 32, 256
TOLERANCE = 1e-4
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
PUBLISHED = "Xenova/all-MiniLM-L6-v2"


def paragraphs() -> list[str]:
    """A seeded choice from Python's language reference, without its code and tables."""
    found = [part for topic in topics.values() for part in topic.split("\n\n")]
    prose = [" ".join(part.split()) for part in found if len(part) > 80 and part[0] != " " and "|" not in part]
    return [prose[index] for index in np.random.default_rng(0).permutation(len(prose))[:TEXTS]]


def write_requests(repository: str, folder: Path, names: list[str]) -> None:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(repository)
    for file, texts in ("other.npz", paragraphs()[:3]), ("inputs.npz", paragraphs()):
        batch = tokenizer(texts, padding=True, truncation=True, max_length=MOST_TOKENS, return_tensors="np")
        np.savez(folder / file, **{name: batch[name] for name in names})


def download(folder: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(PUBLISHED, "onnx/model.onnx"), folder / "model.onnx")
    write_requests(PUBLISHED, folder, ["input_ids", "attention_mask", "token_type_ids"])


def export_reranker(folder: Path) -> None:
    import torch
    import transformers
    from export import Call, first_output

    names = ["input_ids", "attention_mask"]
    model = Call(transformers.AutoModelForSequenceClassification.from_pretrained(RERANKER), first_output).eval()
    mask = torch.ones(2, 9, dtype=torch.int64).triu()
    axes = {name: {0: "batch", 1: "sequence"} for name in names}
    with warnings.catch_warnings(action="ignore"):
        path = str(folder / "model.onnx")
        torch.onnx.export(model, (mask * 7, mask), path, input_names=names, dynamic_axes=axes, dynamo=False)
    write_requests(RERANKER, folder, names)


MODELS: dict[str, Callable[[Path], None]] = {
    "ms-marco-MiniLM-L6-v2": export_reranker,
    "all-MiniLM-L6-v2": download,
}


class OneAtATime(Contestant):
    """Runs each text alone and without padding. Its outputs are the texts' first outputs."""

    def open(self, model: Path, threads: int, feed: Feed) -> Opened:
        whole = super().open(model, threads, feed)

        def run(batch: Feed) -> Outputs:
            lengths = batch["attention_mask"].sum(1)
            texts = [
                {name: rows[i : i + 1, :length] for name, rows in batch.items()} for i, length in enumerate(lengths)
            ]
            return [whole.run(text)[0] for text in texts]

        return Opened(run, whole.settle)


def embeddings(result: Result, mask: NDArray[Any]) -> NDArray[Any]:
    """One row for each text of the timed request. An output for each token is averaged over the live ones."""
    rows = result.answers[0] if len(result.answers[0]) == len(mask) else [each[0] for each in result.answers]
    return np.array([row[:n].mean(0) if row.ndim == 2 else row for row, n in zip(rows, mask.sum(1), strict=False)])


def measure(folder: Path, threads: int, rounds: int) -> None:
    mask = np.load(folder / "inputs.npz")["attention_mask"]
    ours = {"default": Contestant("ferrule")}
    if MODELS[folder.name] is download:
        ours["`padding=zero`"] = Contestant("ferrule", {"padding": "zero"})
    peers = {
        "alone": OneAtATime("ferrule"),
        "onnxruntime": Contestant("onnxruntime"),
        "openvino": Contestant("openvino"),
        "openvino-static": Contestant("openvino", static=True),
    }
    results = contest(ours | peers, folder, threads, rounds)
    expected = embeddings(results["onnxruntime"], mask)
    for name in [*ours, "alone"]:
        error = np.linalg.norm(embeddings(results[name], mask) - expected) / np.linalg.norm(expected)
        if not error <= TOLERANCE:
            sys.exit(f"{folder.name}, {name}: the answer is off by {error:.0e}")
    for name in ours:
        result = results[name]
        openvino = min(result.speed_up(results[peer]) for peer in ("openvino", "openvino-static"))
        ratios = result.speed_up(results["onnxruntime"]), openvino, result.speed_up(results["alone"])
        cells = [
            folder.name,
            name,
            f"{mask.mean():.0%}",
            f"{result.milliseconds():.3g}",
            *(f"{x:.2f}x" for x in ratios),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.set_defaults(names=list(MODELS))
    args = parse_contest(parser)
    print(
        "| Model | Options | Live tokens | Ferrule ms | Over ONNX Runtime | Over OpenVINO | Over one text at a time |"
    )
    print("|---|---|--:|--:|--:|--:|--:|")
    for name in args.names:
        folder = args.zoo / "trained" / name
        if not (folder / "inputs.npz").exists():
            folder.mkdir(parents=True, exist_ok=True)
            MODELS[name](folder)
        measure(folder, args.threads, args.rounds)


if __name__ == "__main__":
    main()
