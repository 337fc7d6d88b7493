"""A call that fails or is cancelled says why, and leaves its sequences as they were."""

import threading

import numpy as np
import onnx
import pytest
from generator_support import Text, make, open_generator, tokens_of
from support import assert_close, node

import ferrule

# ---- Errors ----


@pytest.mark.parametrize("place", ["paged", "dense"])
@pytest.mark.parametrize("name", ["genai", "gpt2"])
def test_a_full_context_is_an_error_and_the_sequence_goes_on(name, place, tmp_path):
    """With no configuration, the limit is the size of the table of rotations or positions."""
    model = make(name, context=70, layers=1)
    model.files = {"model.onnx": model.model}
    generator = open_generator(model, tmp_path, place)
    assert generator.context_length == 70
    text = Text(model, generator, tokens_of(68))
    with pytest.raises(ferrule.LimitExceededError, match=r"context is full.* 68 .* 3 .* 70"):
        text.sequence.append([1, 2, 3])
    for token in list(text.sequence.generate(stop_tokens=[])):
        text.take(token)
    assert len(text.sequence) == 70
    with pytest.raises(ferrule.LimitExceededError, match=r"too long.* 71 .* 70"):
        text.sequence.append([1] * 71)
    with pytest.raises(ferrule.LimitExceededError, match="context is full"):
        text.sequence.next()
    text.check()


def test_a_model_that_cuts_its_cache_to_a_window_is_served_until_it_does(tmp_path):
    model = make("plain", window=6)
    graph = model.model.graph
    for name, value in {"from": -5, "to": 2**62, "axis": 2}.items():
        graph.initializer.append(onnx.numpy_helper.from_array(np.array([value]), name))
    for output in graph.output[1:3]:
        for names in (names for each in graph.node for names in (each.input, each.output)):
            names[:] = [f"{name}.whole" if name == output.name else name for name in names]
        graph.node.append(node("Slice", [f"{output.name}.whole", "from", "to", "axis"], [output.name]))
    text = Text(model, ferrule.Generator(model.save(tmp_path), threads=1), tokens_of(4))
    text.append([7])
    with pytest.raises(ferrule.UnsupportedError, match=r"keeps only 5 of the 6 positions.* sliding window"):
        text.sequence.append([8])
    text.check()


def test_wrong_calls_leave_the_sequence_as_it_was(tmp_path):
    model = make("plain")
    generator = open_generator(model, tmp_path)
    text, empty = Text(model, generator, [4, 5]), generator.start()
    for call, words in [
        (lambda: text.sequence.append([1, 97]), "97"),
        (lambda: text.sequence.append([-1]), "-1"),
        (lambda: text.sequence.rewind(3), "has only 2"),
        (lambda: generator.next([text.sequence, empty]), "empty"),
        (empty.logits, "empty"),
        (lambda: generator.start({"input_ids": np.array([[1]])}), "no encoder"),
    ]:
        with pytest.raises(ferrule.InvalidArgumentError, match=words):
            call()
    text.check()


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({}, "missing input 'input_ids'"),
        ({"input_ids": np.array([[1], [2]])}, "batch of one"),
        ({"input_ids": np.zeros((1, 0), np.int64)}, "not empty"),
        ({"input_ids": np.array([[-1]])}, "-1 is negative"),
        ({"input_ids": np.array([[97]])}, "97"),
        ({"input_id": np.array([[1]])}, "no input 'input_id'"),
    ],
)
def test_wrong_inputs_for_the_encoder_are_named(inputs, words, tmp_path):
    with pytest.raises(ferrule.Error, match=words):
        open_generator(make("pair"), tmp_path).start(inputs)


def test_the_encoder_runs_once_and_can_be_cancelled(tmp_path):
    model, source = make("pair"), [4, 5, 6]
    generator = open_generator(model, tmp_path)
    sequence, inputs = generator.start(), {"input_ids": np.array([source])}
    sequence.cancel()
    with pytest.raises(ferrule.CancelledError):
        sequence.encode(inputs)
    with pytest.raises(ferrule.InvalidArgumentError, match="needs the encoder's inputs"):
        sequence.append(0)
    sequence.encode(inputs)
    with pytest.raises(ferrule.InvalidArgumentError, match="already"):
        sequence.encode({"input_ids": np.array([[7]])})
    sequence.append(0)
    assert_close(sequence.logits(), model.logits([0], source)[-1], 2e-5)


def test_a_missing_start_token_is_named(tmp_path):
    model = make("pair")
    del model.files["config.json"]["decoder_start_token_id"]
    with pytest.raises(ferrule.InvalidArgumentError, match="decoder_start_token_id"):
        open_generator(model, tmp_path).generate(inputs={"input_ids": [[4]]})


def test_values_that_overflow_a_float16_cache_are_blamed_on_it(tmp_path):
    model = make("plain")
    (weight,) = (each for each in model.model.graph.initializer if each.name == "0.v")
    weight.raw_data = (np.frombuffer(weight.raw_data, np.float32) * np.float32(1e6)).tobytes()
    assert list(open_generator(model, tmp_path).generate([5, 6], 1)) == model.greedy([5, 6], 1)
    with pytest.raises(ferrule.InvalidModelError, match=r"'precision'.*65504.*NaN"):
        list(open_generator(model, tmp_path, precision="bf16").generate([5, 6], 1))


@pytest.mark.parametrize("place", ["paged", "dense"])
def test_a_pass_that_fails_undoes_the_chunks_before_it(place, tmp_path):
    """Positions are looked up in a way that hides the size of their table, so the model itself runs off its end."""
    model = make("gpt2", context=300, layers=1)
    (gather,) = (each for each in model.model.graph.node if each.input[0] == "positions")
    gather.input[1] = "hidden_positions"
    model.model.graph.node.insert(0, node("Abs", "position_ids", "hidden_positions"))
    model.files = {"model.onnx": model.model}
    text = Text(model, open_generator(model, tmp_path, place), tokens_of(10))
    before = text.sequence.logits()
    with pytest.raises(ferrule.Error):
        text.sequence.append(tokens_of(295))
    np.testing.assert_array_equal(text.sequence.logits(), before)
    text.append([1, 2])
    text.check()


# ---- Cancellation ----


def test_a_cancellation_is_reported_once(tmp_path):
    model = make("genai")
    generator = open_generator(model, tmp_path)
    first, second = Text(model, generator, [4, 5]), Text(model, generator, [6])
    for call in [second.sequence.next, lambda: generator.append([first.sequence, second.sequence], [1, 2])]:
        second.sequence.cancel()
        with pytest.raises(ferrule.CancelledError):
            call()
        first.check()
        second.check()


def test_another_thread_cancels_a_long_prompt(tmp_path):
    model = make("plain", context=1 << 20)
    generator = open_generator(model, tmp_path)
    text = Text(model, generator, tokens_of(10))
    pages, runs = generator.describe()["cache_bytes"], generator.stats()["runs"]

    def cancel_once_under_way():
        while generator.stats()["runs"] < runs + 2:
            pass
        text.sequence.cancel()

    canceller = threading.Thread(target=cancel_once_under_way, daemon=True)
    canceller.start()
    with pytest.raises(ferrule.CancelledError):
        text.sequence.append(np.ones(1 << 17, np.int64))
    canceller.join()
    assert generator.describe()["cache_bytes"] == pages
    text.append([3])
    text.check()
