"""Generator and its sequences of tokens."""

import contextvars
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Set
from pathlib import Path
from typing import Any, NoReturn, Unpack

import numpy as np
from numpy.typing import NDArray

from . import _native, _options
from ._errors import InvalidArgumentError
from ._pickling import Origin
from ._session import Feed, InferenceSession
from ._tokens import PackedSampling, Sampling, Tokens, pack_sampling, pack_samplings, token_array, whole_number


class Generator:
    """A language model, which any number of threads may use at once.

    `path` is a folder of onnxruntime-genai or optimum, or a model that takes and gives past keys and values. Keywords
    are a session's options, such as `threads=2`.
    """

    folder: Path  # which has the configuration files, and the tokenizer's
    vocabulary_size: int
    context_length: int | None  # the most tokens that a sequence can hold, if that is known
    stop_tokens: tuple[int, ...]
    start_token: int | None  # that the decoder of an encoder-decoder model starts from
    decoder: InferenceSession
    encoder: InferenceSession | None

    def __init__(self, path: str | os.PathLike[Any], **options: Any) -> None:
        if not isinstance(path, str | os.PathLike):
            raise InvalidArgumentError(f"a generator opens the path of a folder or a model, not {type(path).__name__}")
        pairs = _options.to_pairs(_options.with_current_device(options))
        self._handle = _native.Generator(_options.encode(path), pairs)
        self._origin = Origin.note(_options.encode(path), pairs)
        folder, self.vocabulary_size, context_length, stop_tokens, start_token, has_encoder = self._handle.facts()
        self.folder = Path(os.fsdecode(folder)).absolute()
        self.context_length = context_length or None
        self.stop_tokens = tuple(stop_tokens)
        self.start_token = start_token if start_token >= 0 else None
        self.decoder = InferenceSession._of_generator(self._handle, pairs, encoder=False)
        self.encoder = InferenceSession._of_generator(self._handle, pairs, encoder=True) if has_encoder else None

    def __getstate__(self) -> dict[str, Any]:
        """A generator pickles as its absolute path, its options and its sessions' choices of precision."""
        choices = [session._choices_made() for session in self._sessions()]
        path = os.fsdecode(self._origin.path or b"")
        return {"path": path, "options": self._origin.portable_options(), "choices": choices}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        # In a context of its own, where no `ferrule.device` block applies.
        contextvars.Context().run(Generator.__init__, self, state["path"], **state["options"])
        # An earlier release's pickle has no choices.
        for session, choices in zip(self._sessions(), state.get("choices", ()), strict=False):
            session.set_choices(choices)

    def _sessions(self) -> list[InferenceSession]:
        return [self.decoder, self.encoder] if self.encoder else [self.decoder]

    def start(self, inputs: Feed | None = None) -> "TokenSequence":
        """An empty sequence. Given an encoder's inputs, it also calls the sequence's `encode`."""
        sequence = TokenSequence(self, self._handle.start())
        if inputs is not None:
            sequence.encode(inputs)
        return sequence

    def next(self, sequences: Iterable["TokenSequence"], **sampling: Any) -> list[int]:
        """As each sequence's own `next`, in one pass over the weights. Their lengths may differ.

        A keyword is one value for all, or a list with a value for each sequence.
        """
        handles = self._handles(sequences)
        samplings = pack_samplings(sampling, len(handles))
        return self._handle.next(handles, samplings) if handles else []

    def append(self, sequences: Iterable["TokenSequence"], tokens: Tokens) -> None:
        """Appends one token to each sequence, in one pass over the weights."""
        handles, checked = self._handles(sequences), token_array(tokens, self.vocabulary_size)
        if len(checked) != len(handles):
            raise InvalidArgumentError(f"each sequence takes one token, but {len(handles)} got {len(checked)}")
        if handles:
            self._handle.append(handles, checked)

    def _handles(self, sequences: Iterable["TokenSequence"]) -> tuple[_native.Sequence, ...]:
        if not isinstance(sequences, Iterable):
            raise InvalidArgumentError(f"expected a list of sequences, not {type(sequences).__name__}")
        places: dict[_native.Sequence, int] = {}
        for place, each in enumerate(sequences):
            if not isinstance(each, TokenSequence):
                raise InvalidArgumentError(
                    f"expected sequences from `start`, but item {place} is {type(each).__name__}"
                )
            if each.generator is not self:
                raise InvalidArgumentError(f"sequence {place} belongs to another generator")
            if (first := places.setdefault(each._handle, place)) != place:
                raise InvalidArgumentError(f"sequences {first} and {place} are the same one; `fork` makes a second")
        return tuple(places)

    def generate(
        self,
        token_ids: Tokens = (),
        max_new_tokens: int | None = None,
        *,
        inputs: Feed | None = None,
        stop_tokens: Tokens | None = None,
        **sampling: Unpack[Sampling],
    ) -> Iterator[int]:
        """Reads a prompt into a new sequence, and returns that sequence's `generate`.

        An encoder-decoder model takes `inputs` as `start` does, and its prompt is `start_token` unless one is given.
        """
        prompt = token_array(token_ids, self.vocabulary_size)
        if not prompt and self.encoder:
            if self.start_token is None:
                raise InvalidArgumentError(
                    f"no configuration file in {self.folder} has a decoder_start_token_id, so give the decoder a "
                    "prompt; Whisper's begins with <|startoftranscript|>"
                )
            prompt.append(self.start_token)
        if not prompt:
            raise InvalidArgumentError("the prompt is empty, and a model needs at least one token to go on from")
        sequence = self.start(inputs)
        tokens = sequence.generate(max_new_tokens, stop_tokens=stop_tokens, **sampling)  # checks them before the work
        sequence._handle.append(prompt)
        return tokens

    def describe(self) -> dict[str, Any]:
        """How the keys and values are kept, the bytes that they take now, and which shortcuts the model allows."""
        return dict(json.loads(self._handle.describe()))

    def stats(self) -> dict[str, Any]:
        """The decoder's runs, hits, misses, compiles and so on."""
        return self.decoder.stats()

    def summary(self) -> str:
        """What runs where and why, laid out for reading."""
        if self.encoder:
            return f"Encoder\n{self.encoder.summary().rstrip()}\n\nDecoder\n{self.decoder.summary()}"
        return self.decoder.summary()


class TokenSequence:
    """One text, with its cache of keys and values. `Generator.start` makes it, and one thread at a time may use it.

    A call that fails or is cancelled leaves it as it was.
    """

    generator: Generator

    def __init__(self, generator: Generator, handle: _native.Sequence) -> None:
        self.generator, self._handle = generator, handle

    def __len__(self) -> int:
        return len(self._handle)

    def __repr__(self) -> str:
        return f"<ferrule.TokenSequence of {len(self)} tokens>"

    def __copy__(self) -> "TokenSequence":
        return self.fork()

    def __deepcopy__(self, _memo: object) -> "TokenSequence":
        return self.fork()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a TokenSequence cannot be pickled; send its `tokens`, and append them to a new one")

    @property
    def tokens(self) -> list[int]:
        return memoryview(self._handle.tokens()).cast("q").tolist()

    def encode(self, inputs: Feed) -> None:
        """Runs the encoder of an encoder-decoder model, on a batch of one. It comes once, before the first token."""
        if not isinstance(inputs, Mapping):
            raise InvalidArgumentError("an encoder's inputs are a dict; a prompt goes to `append`")
        converter = self.generator.encoder or self.generator.decoder
        # Copies, since the decoder may read them in each step, long after the caller has changed them.
        copies = {name: value.copy() if isinstance(value, np.ndarray) else value for name, value in inputs.items()}
        converted = converter._convert_feed(copies)
        self._handle.encode(tuple(converted), tuple(converted.values()))

    def append(self, token_ids: Tokens) -> None:
        """Has the model read a token, or a list or a flat array of them."""
        self._handle.append(token_array(token_ids, self.generator.vocabulary_size))

    def logits(self) -> NDArray[np.float32]:
        """Those of the last position, as a new array."""
        return self._handle.logits()

    def next(self, **sampling: Unpack[Sampling]) -> int:
        """Chooses a token and appends it. It is the likeliest, unless given `temperature`, `top_k`, `top_p` or `seed`.

        The random number follows from the seed and the sequence's length, so pass the same seed for a whole text.
        """
        return self._handle.next(pack_sampling(sampling) if sampling else None)

    def generate(
        self, max_new_tokens: int | None = None, *, stop_tokens: Tokens | None = None, **sampling: Unpack[Sampling]
    ) -> Iterator[int]:
        """Yields what `next` chooses, up to `max_new_tokens`, a stop token or the end of the context.

        A stop token is appended but not yielded. `stop_tokens` replaces the generator's, so `[]` goes on through them.
        """
        steps = itertools.count() if max_new_tokens is None else range(whole_number("max_new_tokens", max_new_tokens))
        stops = set(self.generator.stop_tokens)
        if stop_tokens is not None:
            ordered = list(stop_tokens) if isinstance(stop_tokens, Set) else stop_tokens
            stops = set(token_array(ordered, self.generator.vocabulary_size))
        return self._generate(steps, stops, pack_sampling(sampling))

    def _generate(self, steps: Iterable[int], stops: Set[int], sampling: PackedSampling) -> Iterator[int]:
        for _ in steps:
            token = self._handle.next(sampling)
            if token in stops:
                return
            yield token
            if len(self._handle) == self.generator.context_length:
                return

    def rewind(self, length: int) -> None:
        """Keeps the first `length` tokens."""
        self._handle.rewind(whole_number("the length to rewind to", length))

    def fork(self) -> "TokenSequence":
        """A sequence with the same tokens, which shares the cache until either changes it."""
        return TokenSequence(self.generator, self._handle.fork())

    def cancel(self) -> None:
        """Makes one call that runs the model raise CancelledError: the one in flight, or else the next.

        Any thread may call it.
        """
        self._handle.cancel()

    def clear_cancel(self) -> None:
        """Withdraws a cancellation that no call has met yet."""
        self._handle.clear_cancel()
