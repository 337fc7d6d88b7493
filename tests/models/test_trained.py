"""Trained models agree with ONNX Runtime, with no fallback backend."""

import numpy as np
import pytest
from catalogue import MODELS, fetch
from comparison import TOLERANCE, error_and_bound, open_ferrule, open_onnxruntime
from support import assert_close

THREADS = 2


def both_sessions(name):
    path = fetch(name)[0]
    return open_ferrule(path, THREADS), open_onnxruntime(path, THREADS)


@pytest.mark.parametrize("name", MODELS)
def test_agrees_with_onnxruntime(name):
    error, bound = error_and_bound(name, *both_sessions(name))
    assert error <= bound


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
