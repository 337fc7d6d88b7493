"""Trained models agree with ONNX Runtime, with no fallback backend."""

import numpy as np
import pytest
import samples
from catalogue import MODELS, SMALL, fetch
from comparison import TOLERANCE, error_and_bound, open_ferrule, open_onnxruntime, with_float16_operands, worst_error
from support import assert_close, relative_error

THREADS = 2


def both_sessions(name):
    path = fetch(name)[0]
    return open_ferrule(path, THREADS), open_onnxruntime(path, THREADS)


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.small] * (name in SMALL)) for name in MODELS])
def test_agrees_with_onnxruntime(name):
    error, bound = error_and_bound(name, *both_sessions(name))
    assert error <= bound


@pytest.mark.small
def test_quantised_minilm_gives_the_same_answers_for_text():
    """The whole file, uncut. In most short texts no value is nearly a tie, and then nothing but rounding may differ."""
    ours, theirs = both_sessions("minilm-quantised")
    words = " ".join(samples.SENTENCES).split()
    batch = samples.tokens("Xenova/all-MiniLM-L6-v2", [" ".join(words[i : i + 3]) for i in range(len(words) - 2)])
    errors = []
    for row, length in enumerate(batch["attention_mask"].sum(1)):
        feed = {name: value[row : row + 1, :length] for name, value in batch.items()}
        errors.append(relative_error(ours.run(None, feed)[0], theirs.run(None, feed)[0]))
    assert np.quantile(errors, 0.75) <= 1e-5
    assert np.mean(errors) <= 0.025  # the float32 original is 0.15 away


@pytest.mark.small
@pytest.mark.parametrize("name", ["resnet18-qdq", "resnet18-qlinear"])
def test_quantised_resnet_gives_the_same_answers_for_photographs(name):
    """The whole file, uncut. The float32 original is 0.03 away."""
    assert worst_error(*both_sessions(name), fetch(name)[1]) <= 0.01


def generate(session, prompt, count):
    """Greedy decoding from an empty past. Returns the tokens and the logits that chose them."""
    names = [port.name for port in session.get_inputs()]
    ids, past = prompt, [np.zeros((1, 12, 0, 64), np.float32)] * 12
    tokens, scores = [], []
    for _ in range(count):
        logits, *past = session.run(None, dict(zip(names, [ids, *past], strict=True)))
        ids = logits[:, -1:].argmax(-1)
        tokens.append(ids.item())
        scores.append(logits[0, -1])
    return tokens, scores


def test_distilgpt2_gives_the_same_32_tokens():
    prompt = np.array([[464, 26450, 5667, 262, 36442, 379, 3598, 11, 290]])
    (tokens, scores), (expected, expected_scores) = (generate(each, prompt, 32) for each in both_sessions("distilgpt2"))
    assert tokens == expected
    assert len(set(tokens)) > 5
    assert_close(scores, expected_scores, TOLERANCE)


@pytest.mark.small
def test_silero_follows_speech_with_its_state():
    def probabilities(session):
        state, found = np.zeros((2, 1, 128), np.float32), []
        for frame in fetch("silero-vad-sequence")[1][0]["input"]:
            speech, state = session.run(None, {"input": frame[None], "state": state, "sr": np.array(16000)})
            found.append(speech.item())
        return np.array(found)

    got, expected = map(probabilities, both_sessions("silero-vad"))
    assert expected.max() > 0.9
    assert_close(got, expected, TOLERANCE)


# These amplify any rounding, so that float16 products too take them past 2e-3.
SENSITIVE = ("piper", "rapidocr-detect", "detr-torchscript", "detr-dynamo")
FLOAT_MODELS = [name for name, model in MODELS.items() if not model.original and name not in SENSITIVE]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.small] * (name in SMALL)) for name in FLOAT_MODELS]
)
def test_f16_is_near_float32(name):
    path, feeds = fetch(name)
    session = open_ferrule(path, THREADS, precision="f16")
    assert worst_error(session, open_onnxruntime(path, THREADS), feeds) <= 2e-3


@pytest.mark.parametrize("name", SENSITIVE)
def test_f16_is_like_float16_products_on_a_sensitive_model(name):
    path, feeds = fetch(name)
    exact = open_onnxruntime(path, THREADS)
    theirs = worst_error(open_onnxruntime(with_float16_operands(path), THREADS), exact, feeds)
    assert theirs > 2e-3
    assert worst_error(open_ferrule(path, THREADS, precision="f16"), exact, feeds) <= 2 * theirs
