"""Checks on what generation takes: lists of tokens, counts, and the settings that choose a token."""

import difflib
import math
import operator
import reprlib
from array import array
from collections.abc import Iterable, Mapping, Set
from typing import Any, SupportsIndex, TypedDict

import numpy as np

from ._errors import InvalidArgumentError

Tokens = Iterable[SupportsIndex] | SupportsIndex
# The members of ferrule_sampling, in its order. None is greedy.
PackedSampling = tuple[float, float, int, float, int, bool] | None
_INT64_MAX = 2**63 - 1
_INTEGERS = (int, np.integer)
_REALS = (float, int, np.floating, np.integer)


class Sampling(TypedDict, total=False):
    """How a token is chosen. None leaves a step out, and with no step the largest logit wins."""

    repetition_penalty: float | None
    temperature: float | None  # 1 if only a later setting is given
    top_k: int | None
    top_p: float | None
    seed: int | None


def whole_number(what: str, value: Any, most: int = _INT64_MAX) -> int:
    if isinstance(value, bool) or not isinstance(value, _INTEGERS):
        raise InvalidArgumentError(f"{what} is a whole number, not {reprlib.repr(value)}")
    if value < 0:
        raise InvalidArgumentError(f"{what} cannot be negative, and is {reprlib.repr(int(value))}")
    if value > most:
        raise InvalidArgumentError(f"{what} is at most {most}, not {reprlib.repr(int(value))}")
    return int(value)


def _real_number(what: str, value: Any, *, zero: bool, most: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, _REALS):
        raise InvalidArgumentError(f"{what} is a number, not {reprlib.repr(value)}")
    number = math.inf if isinstance(value, int) and value.bit_length() > 1023 else float(value)
    if not (0 <= number <= most and number < math.inf and (zero or number > 0)):
        bounds = f"{'0 or more' if zero else 'above 0'} and {f'at most {most}' if most < math.inf else 'finite'}"
        raise InvalidArgumentError(f"{what} must be {bounds}, not {reprlib.repr(value)}")
    return number


def pack_sampling(settings: Mapping[str, Any]) -> PackedSampling:
    if not settings:
        return None
    known = Sampling.__annotations__
    for name in settings:
        if name not in known:
            hint = "".join(f" (did you mean {near!r}?)" for near in difflib.get_close_matches(name, known, 1))
            raise InvalidArgumentError(f"unknown keyword {name!r}{hint}; a token is chosen by {', '.join(known)}")
    penalty, temperature, top_k, top_p, seed = map(settings.get, known)
    if temperature is None:
        temperature = float(top_k is not None or top_p is not None or seed is not None)
    return (
        0.0 if penalty is None else _real_number("repetition_penalty", penalty, zero=False),
        _real_number("temperature", temperature, zero=True),
        0 if top_k is None else whole_number("top_k", top_k),
        0.0 if top_p is None else _real_number("top_p", top_p, zero=False, most=1),
        0 if seed is None else whole_number("seed", seed, 2**64 - 1),
        seed is not None,
    )


def pack_samplings(settings: Mapping[str, Any], count: int) -> tuple[PackedSampling, ...]:
    """One for each of `count` sequences. A setting is one value for all, or a list with a value for each."""
    lists = {name: value for name, value in settings.items() if isinstance(value, list | tuple | range | np.ndarray)}
    if not lists:
        return (pack_sampling(settings),) * count
    for name, values in lists.items():
        if np.shape(values) != (count,):
            raise InvalidArgumentError(f"{name} is one value, or one for each of the {count} sequences, not {values}")
    return tuple(pack_sampling({**settings, **{name: lists[name][row] for name in lists}}) for row in range(count))


def _listed(tokens: Any) -> list[Any]:
    if isinstance(tokens, str | bytes | bytearray):
        raise InvalidArgumentError("tokens are whole numbers, not text; ferrule.text.Tokenizer turns text into them")
    if hasattr(tokens, "__array__"):
        tokens = np.asarray(tokens)
        if tokens.ndim > 1:
            raise InvalidArgumentError(f"tokens are a flat list, not an array of shape {tokens.shape}; pass one row")
        return list(tokens.ravel().tolist())
    if isinstance(tokens, Mapping | Set):
        raise InvalidArgumentError(f"tokens are a list of whole numbers, not a {type(tokens).__name__}")
    return list(tokens) if isinstance(tokens, Iterable) else [tokens]


def token_array(tokens: Tokens, vocabulary_size: int) -> "array[int]":
    """Takes one token, or several in a list, a flat array or any other iterable."""
    items = _listed(tokens)
    if {*map(type, items)} != {int}:
        for place, item in enumerate(items):
            if isinstance(item, np.ndarray | np.generic):
                item = items[place] = item.tolist()
            if isinstance(item, list | tuple):
                raise InvalidArgumentError("tokens are a flat list, not a list of lists; pass one row")
            if isinstance(item, bool) or not isinstance(item, SupportsIndex):
                raise InvalidArgumentError(f"a token is a whole number, but item {place} is {reprlib.repr(item)}")
        items = list(map(operator.index, items))
    if items and not (min(items) >= 0 and max(items) < vocabulary_size):
        place, token = next(pair for pair in enumerate(items) if not 0 <= pair[1] < vocabulary_size)
        raise InvalidArgumentError(
            f"token {reprlib.repr(token)} (item {place}) is out of range: the vocabulary is 0 to {vocabulary_size - 1}"
        )
    return array("q", items)
