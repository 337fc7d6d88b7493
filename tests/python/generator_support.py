"""Driving a generator's sequences, and holding them against ONNX Runtime reading the same tokens from scratch."""

import numpy as np
from decoders import FORMS, decoder, encoder_decoder
from gpu_support import GPU
from support import assert_close, require_backend

import ferrule

MODELS = [*FORMS, "pair", "merged_pair"]
RAGGED = ["genai", "plain", "gpt2", "attention", "merged"]
PLACES = {"paged": {}, "dense": {"backends": ["reference"]}, "device": {"device": GPU}}
TOLERANCE = 2e-5


def make(name, **sizes):
    return encoder_decoder(name == "merged_pair", **sizes) if "pair" in name else decoder(name, **sizes)


def open_generator(model, folder, place="paged", **options):
    if place == "device":
        require_backend(GPU)
    generator = ferrule.Generator(model.save(folder), **({"threads": 1} | PLACES[place] | options))
    assert generator.describe()["cache"] == ("paged" if place == "paged" else "dense")
    return generator


def tokens_of(count, seed=0):
    return np.random.default_rng([seed, count]).integers(0, 97, count).tolist()


class Text:
    """A sequence, beside a plain list of what its tokens should be."""

    def __init__(self, model, generator, tokens=(), source_length=9):
        self.model, self.tokens = model, []
        self.source = tokens_of(source_length, 1) if generator.encoder else None
        self.sequence = generator.start(self.source and {"input_ids": np.array([self.source])})
        self.append(tokens)

    def append(self, tokens):
        self.sequence.append(tokens)
        self.tokens += tokens

    def fork(self):
        twin = object.__new__(Text)
        vars(twin).update(vars(self), sequence=self.sequence.fork(), tokens=list(self.tokens))
        return twin

    def expected(self):
        return self.model.logits(self.tokens, self.source)[-1]

    def check(self, tolerance=TOLERANCE):
        assert self.sequence.tokens == self.tokens
        assert_close(self.sequence.logits(), self.expected(), tolerance)

    def take(self, token):
        """Notes a greedy choice, which must be the likeliest token to within rounding."""
        expected = self.expected()
        assert expected[token] >= expected.max() - 1e-4
        self.tokens.append(token)


def step_together(generator, texts):
    for text, token in zip(texts, generator.next([text.sequence for text in texts]), strict=True):
        text.take(token)


def run_program(model, generator, seed, steps):
    dice = np.random.default_rng(seed)
    texts = [Text(model, generator, tokens_of(60 + 2 * i, seed), source_length=60 + 8 * i) for i in range(2)]
    for _ in range(steps):
        text = texts[dice.integers(len(texts))]
        group = [texts[i] for i in dice.permutation(len(texts))[: dice.integers(2, 5)]]
        match dice.choice(["append", "rewind", "fork", "next", "batch", "append_each", "check"]):
            case "append":
                text.append(dice.integers(0, 97, dice.choice([1, 2, 5, 66] if len(text.tokens) < 99 else 3)).tolist())
            case "rewind":
                length = int(dice.choice([0, 1, 63, 64, 65, len(text.tokens) - 1, len(text.tokens)]))
                text.tokens = text.tokens[:length]
                text.sequence.rewind(len(text.tokens))
                text.append([] if text.tokens else [3])
            case "fork":
                texts = [*texts, text.fork()][-4:]
            case "next":
                text.take(text.sequence.next())
            case "batch":
                for _ in range(3):
                    step_together(generator, group)
            case "append_each":
                generator.append([each.sequence for each in group], added := tokens_of(len(group), seed))
                for each, token in zip(group, added, strict=True):
                    each.tokens.append(token)
            case "check":
                text.check()
    for text in texts:
        text.check()
