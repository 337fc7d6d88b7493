"""The choice of a token, held against the distribution that NumPy works out in float64."""

import numpy as np
import pytest
from support import make_model, node, random

import ferrule


def fixed_logits(logits, folder):
    """A generator whose logits are these, whatever the tokens."""
    cache = (np.float32, ["batch", 1, "length", 1])
    nodes = [
        node("Cast", "input_ids", "x", to=1),
        node("Unsqueeze", "x axes", "key"),
        node("Concat", "past.0.key key", "present.0.key", axis=2),
        node("Shape", "input_ids", "rows", end=1),
        node("Concat", "rows ones", "shape", axis=0),
        node("Expand", "table shape", "logits"),
    ]
    inputs = {"input_ids": (np.int64, ["batch", "count"]), "past.0.key": cache}
    outputs = {"logits": (np.float32, ["batch", 1, len(logits)]), "present.0.key": cache}
    model = make_model(nodes, inputs, outputs, {"table": np.float32(logits), "axes": [1, 3], "ones": [1, 1]})
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return ferrule.Generator(folder, threads=1)


def draws(generator, count, prompt=(0,), **sampling):
    sequence = generator.start()
    sequence.append(prompt)
    tokens = []
    for seed in range(count):
        tokens.append(sequence.next(seed=seed, **sampling))
        sequence.rewind(len(prompt))
    return np.array(tokens)


def probabilities(logits, prompt=(0,), temperature=1.0, top_k=None, top_p=1.0, repetition_penalty=1.0):
    scores, seen = np.float32(logits).astype(np.float64), list(set(prompt))
    scores[seen] = np.where(scores[seen] > 0, scores[seen] / repetition_penalty, scores[seen] * repetition_penalty)
    order = np.argsort(-scores, kind="stable")[:top_k]
    weights = np.exp((scores[order] - scores.max()) / temperature)
    weights[np.cumsum(weights) - weights >= top_p * weights.sum()] = 0
    result = np.zeros(len(scores))
    result[order] = weights / weights.sum()
    return result


def assert_drawn_from(tokens, expected):
    """No impossible token, and a Kolmogorov-Smirnov distance that chance exceeds once in a million."""
    assert expected[tokens].all()
    found = np.bincount(tokens, minlength=len(expected)) / len(tokens)
    for order in (slice(None), np.argsort(expected, kind="stable")):
        assert np.abs(np.cumsum((found - expected)[order])).max() < 2.7 / len(tokens) ** 0.5
    assert found[expected > 20 / len(tokens)].all()


SETTINGS = [
    {},
    {"temperature": 0.4},
    {"temperature": 3.0, "top_k": 7},
    {"top_k": 600},
    {"top_p": 0.6},
    {"temperature": 2.0, "top_p": 0.1},
    {"temperature": 1.5, "top_k": 30, "top_p": 0.8},
    {"repetition_penalty": 1.7, "top_k": 5},
    {"top_k": 10**9},
]


@pytest.mark.parametrize("sampling", SETTINGS, ids=str)
@pytest.mark.parametrize(("size", "count"), [(1, 10), (37, 8000), (1500, 8000), (151_936, 200)])
def test_draws_follow_the_distribution(size, count, sampling, tmp_path):
    logits = 3 * random(size)
    prompt = [*np.argsort(-logits)[:3].tolist() * 2, int(logits.argmin())]
    tokens = draws(fixed_logits(logits, tmp_path), count, prompt, **sampling)
    assert_drawn_from(tokens, probabilities(logits, prompt, **sampling))


@pytest.mark.parametrize("sampling", [{"top_k": 5}, {"top_p": 0.011}, {"top_k": 200, "top_p": 0.052}], ids=str)
def test_of_equal_logits_the_lowest_tokens_are_kept(sampling, tmp_path):
    logits = np.zeros(1001)
    expected = probabilities(logits, **sampling)
    assert set(draws(fixed_logits(logits, tmp_path), 400, **sampling)) == set(np.flatnonzero(expected))


@pytest.mark.parametrize("size", [1, 5, 128, 129, 1000])
def test_greedy_takes_the_first_of_the_largest(size, tmp_path):
    for place in {0, size // 2, size - 1}:
        logits = -1 - np.abs(random(size))
        logits[[place, -1]] = -0.5
        assert draws(fixed_logits(logits, tmp_path), 1, temperature=0) == [place]


def test_a_penalty_alone_is_greedy(tmp_path):
    sequence = fixed_logits([-1.0, 4.0, 3.0, 2.5, -1.5], tmp_path).start()
    sequence.append([0])
    assert [sequence.next(repetition_penalty=2) for _ in range(4)] == [1, 2, 3, 1]


@pytest.mark.parametrize("temperature", [1e-300, 1e-30, 1.0, 1e30, 1e300])
def test_extremes_give_only_possible_tokens(temperature, tmp_path):
    logits = np.full(300, -np.inf)
    logits[[7, 140, 299]] = [3e38, 2e38, -3e38]
    generator = fixed_logits(logits, tmp_path)
    for cut in [{}, {"top_k": 50}, {"top_p": 0.999}]:
        assert set(draws(generator, 30, temperature=temperature, **cut)) <= (
            {7} if temperature < 1e35 else {7, 140, 299}
        )
    assert set(draws(generator, 30, temperature=temperature, top_k=1)) == {7}
    assert set(draws(generator, 30, temperature=temperature, top_p=1e-300)) == {7}


def test_an_infinite_logit_wins(tmp_path):
    logits = random(300)
    logits[[20, 21]] = [-np.inf, np.inf]
    assert set(draws(fixed_logits(logits, tmp_path), 20)) == {21}


@pytest.mark.parametrize("place", [0, 77, 299])
def test_a_nan_is_an_error(place, tmp_path):
    logits = random(300)
    logits[place] = np.nan
    for temperature in (0, 1):
        with pytest.raises(ferrule.InvalidModelError, match="NaN"):
            draws(fixed_logits(logits, tmp_path), 1, temperature=temperature)


def test_a_seed_gives_the_same_text_alone_in_a_batch_and_after_a_rewind(tmp_path):
    generator = fixed_logits(np.zeros(1000), tmp_path)
    texts = [list(generator.generate([1], 20, seed=seed)) for seed in (5, 5, 6)]
    assert texts[0] == texts[1] != texts[2]
    assert len(set(texts[0])) > 15
    assert list(generator.generate([1], 20, temperature=1)) != list(generator.generate([1], 20, temperature=1))
    first = generator.start()
    first.append([1])
    second = first.fork()
    assert [generator.next([first, second], seed=[5, 6]) for _ in range(20)] == np.transpose(texts[1:]).tolist()
    first.rewind(11)
    assert list(first.generate(10, seed=5)) == texts[0][10:]
