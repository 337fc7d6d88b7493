"""Ways to decode with a language model, behind one interface, and how far one's answers are from another's."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]


class Decoder(Protocol):
    def restart(self) -> None:
        """Begins a new text, after freeing the cache of the last one."""

    def read(self, tokens: Sequence[int]) -> Logits:
        """Appends tokens, and returns the logits of the last."""

    def step(self) -> int:
        """Appends the likeliest token. From the second call after `read`, each costs one pass through the model."""


class OurGenerator:
    def __init__(self, folder: Path, threads: int, **options: Any) -> None:
        import ferrule

        self.generator = ferrule.Generator(folder, threads=threads, **options)
        self.restart()

    def restart(self) -> None:
        self.sequence = self.generator.start()

    def read(self, tokens: Sequence[int]) -> Logits:
        self.sequence.append(tokens)
        return self.sequence.logits()

    def step(self) -> int:
        return self.sequence.next()


class RunLoop:
    """The loop that people write by hand, which passes the cache in and out of `run`. `package` is ferrule or
    onnxruntime."""

    def __init__(self, package: Any, folder: Path, threads: int) -> None:
        settings = package.SessionOptions()
        settings.intra_op_num_threads = threads
        self.session = package.InferenceSession(str(folder / "model.onnx"), settings)
        self.shapes = {port.name: port.shape for port in self.session.get_inputs()}
        self.pasts = [name for name in self.shapes if name.startswith("past_key_values.")]
        self.outputs = ["logits", *(f"present.{name.partition('.')[2]}" for name in self.pasts)]
        self.head_size = self.shapes[self.pasts[0]][3]
        if not isinstance(self.head_size, int):  # onnxruntime-genai's builder leaves it open
            self.head_size = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]["head_size"]
        self.restart()

    def restart(self) -> None:
        self.cache = [np.zeros((1, self.shapes[name][1], 0, self.head_size), np.float32) for name in self.pasts]

    def read(self, tokens: Sequence[int]) -> Logits:
        past = self.cache[0].shape[2]
        feed: dict[str, Any] = {"input_ids": np.array([tokens])}
        feed["attention_mask"] = np.ones((1, past + len(tokens)), np.int64)
        if "position_ids" in self.shapes:
            feed["position_ids"] = past + np.arange(len(tokens))[None]
        logits, *self.cache = self.session.run(self.outputs, feed | dict(zip(self.pasts, self.cache, strict=True)))
        self.logits: Logits = logits[0, -1]
        return np.asarray(self.logits)

    def step(self) -> int:
        token = int(self.logits.argmax())
        self.read([token])
        return token


class Genai:
    """onnxruntime-genai with room for `length` tokens, and with or without Ferrule as its execution provider."""

    def __init__(self, folder: Path, threads: int, length: int, *, plugin: bool) -> None:
        import onnxruntime_genai as genai

        config = genai.Config(str(folder))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
        if plugin:
            import ferrule

            name = ferrule.ort.get_ep_name()
            genai.register_execution_provider_library(name, ferrule.ort.get_library_path())
            config.append_provider(name)
            config.set_provider_option(name, "threads", str(threads))
        self.model = genai.Model(config)
        self.parameters = genai.GeneratorParams(self.model)
        self.parameters.set_search_options(max_length=length, min_length=length)  # so no stop token ends it
        self.new_generator = genai.Generator
        self.generator: Any = None

    def restart(self) -> None:
        self.generator = None
        self.generator = self.new_generator(self.model, self.parameters)

    def read(self, tokens: Sequence[int]) -> Logits:
        self.generator.append_tokens(np.array(tokens, np.int32))
        return np.asarray(self.generator.get_logits()[0, -1], np.float32)

    def step(self) -> int:
        self.generator.generate_next_token()
        return int(self.generator.get_next_tokens()[0])


def greedy(decoder: Decoder, prompt: Sequence[int], count: int) -> list[int]:
    decoder.restart()
    decoder.read(prompt)
    return [decoder.step() for _ in range(count)]


def log_probabilities(decoder: Decoder, text: Sequence[int]) -> NDArray[np.float64]:
    """What the model expects at places along a text. It reads a run of 13 tokens and then three single ones, in turn,
    since prompts and decoding have different kernels."""
    decoder.restart()
    ends = [end for end in range(1, len(text) + 1) if end % 16 in (13, 14, 15, 0)]
    logits = np.array([decoder.read(text[start:end]) for start, end in zip([0, *ends], ends, strict=False)], np.float64)
    logits -= logits.max(1, keepdims=True)
    return np.asarray(logits - np.log(np.exp(logits).sum(1, keepdims=True)))


def kl_divergence(exact: NDArray[np.float64], rounded: NDArray[np.float64]) -> float:
    """The mean over the places of two results of `log_probabilities`, in nats."""
    return float((np.exp(exact) * (exact - rounded)).sum(1).mean())
