"""Semantic search with Xenova/all-MiniLM-L6-v2, as it is published on the Hugging Face Hub.

pip install huggingface_hub "tokenizers<1"
python examples/semantic_search.py "how do I make my program faster?" [--corpus FILE]
"""

import argparse
import time
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

import ferrule

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
BATCH = 16
MOST_TOKENS = 256
CORPUS = [
    "Profile the code first, and then optimise the loops where the time goes.",
    "Knead the dough for ten minutes and leave it to rise somewhere warm.",
    "The night train to Vienna leaves from platform four.",
    "A cache keeps results close, so that they need not be computed again.",
    "Tomatoes want full sun and regular watering.",
    "The goalkeeper saved two penalties in the final.",
    "Interest rates were left unchanged for a third month.",
    "Whales sing to one another across hundreds of kilometres.",
]


class Embedder:
    def __init__(self) -> None:
        self.session = ferrule.InferenceSession(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
        self.tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
        self.tokenizer.enable_truncation(MOST_TOKENS)
        self.tokenizer.enable_padding()  # to the longest of each batch: a new shape costs Ferrule little

    def __call__(self, texts: list[str]) -> NDArray[np.float32]:
        """A unit vector for each text: the mean of its tokens' states."""
        encodings = self.tokenizer.encode_batch(texts)
        ids = np.array([each.ids for each in encodings], np.int64)
        mask = np.array([each.attention_mask for each in encodings], np.int64)
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        (states,) = self.session.run(["last_hidden_state"], feed)
        sums = (states * mask[:, :, np.newaxis]).sum(axis=1)
        return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True), np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description="Find the lines that are nearest in meaning to a query.")
    parser.add_argument("query", nargs="?", default="how do I make my program faster?")
    parser.add_argument("--corpus", type=Path, help="a text file with one passage a line")
    parser.add_argument("--top", type=int, default=3)
    args = parser.parse_args()
    corpus = [line for line in args.corpus.read_text().splitlines() if line.strip()] if args.corpus else CORPUS
    if not corpus:
        parser.error(f"{args.corpus} has no text")

    embed = Embedder()
    start = time.perf_counter()
    passages = np.concatenate([embed(corpus[first : first + BATCH]) for first in range(0, len(corpus), BATCH)])
    scores = passages @ embed([args.query])[0]
    print(f"Searched {len(corpus)} passages in {1e3 * (time.perf_counter() - start):.0f} ms for: {args.query}")
    for index in np.argsort(-scores)[: args.top]:
        print(f"{scores[index]:6.3f}  {corpus[index]}")


if __name__ == "__main__":
    main()
