"""ferrule.Generator as Python sees it: arguments, iterators, threads, signals and lifetimes."""

import copy
import gc
import os
import pickle
import signal
import threading
from array import array

import decoders
import numpy as np
import pytest
from support import assert_close

import ferrule

PROMPT = [5, 17, 40, 8]
MODEL = decoders.decoder("genai", context=48)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return MODEL.save(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def generator(folder):
    return ferrule.Generator(folder, threads=1)


def started(generator, tokens=PROMPT):
    sequence = generator.start()
    sequence.append(tokens)
    return sequence


# ---- Arguments ----


def test_what_a_generator_tells(generator, folder):
    assert (generator.folder, generator.vocabulary_size, generator.context_length) == (folder, 97, 48)
    assert (generator.stop_tokens, generator.start_token, generator.encoder) == ((2,), None, None)
    runs = generator.stats()["runs"]
    logits = started(generator).logits()
    assert logits.dtype == np.float32 and logits.flags.writeable
    assert_close(logits, MODEL.logits(PROMPT)[-1])
    assert generator.stats()["runs"] > runs
    assert "cpu" in generator.summary() and generator.describe()["cache"] in ("paged", "dense")
    assert generator.decoder.get_inputs()[0].name == "input_ids"


def test_keywords_are_options(folder):
    assert ferrule.Generator(str(folder), backends=["reference"]).decoder.report()["backends"] == ["reference"]
    with pytest.raises(ferrule.InvalidArgumentError, match="did you mean 'threads'"):
        ferrule.Generator(folder, treads=2)
    with pytest.raises(ferrule.InvalidArgumentError, match="the path of a folder or a model, not bytes"):
        ferrule.Generator(MODEL.model.SerializeToString())
    with pytest.raises(ferrule.FileError, match="nowhere"):
        ferrule.Generator(folder / "nowhere")


def test_tokens_come_in_any_flat_form(generator):
    sequence = generator.start()
    forms = [(1, 2), range(3, 5), np.uint8([5]), np.array([6, 0, 7], ">i4")[::2], array("h", [8]), iter([9])]
    for tokens in [*forms, 10, np.int64(11), [np.int32(12), np.array(13)], [], np.array([])]:
        sequence.append(tokens)
    assert sequence.tokens == list(range(1, 14)) and len(sequence) == 13


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([1, 2.0], "a whole number, but item 1 is 2.0"),
        (np.float32([1]), "a whole number, but item 0 is 1.0"),
        ([True], "item 0 is True"),
        (None, "item 0 is None"),
        ([1, -1], r"token -1 \(item 1\) is out of range: the vocabulary is 0 to 96"),
        ([97], "token 97 .* out of range"),
        ([2**64 + 1], "token 18446744073709551617 .* out of range"),
        (np.uint64([2**63]), "token 9223372036854775808 .* out of range"),
        (np.ones((1, 3), int), r"not an array of shape \(1, 3\)"),
        ([[1, 2]], "not a list of lists"),
        ([[1, [2]]], "not a list of lists"),
        ([np.array(1.5)], "a whole number, but item 0"),
        ("Hello", "not text"),
        (b"Hello", "not text"),
        ({"input_ids": [1]}, "not a dict"),
    ],
)
def test_wrong_tokens_leave_the_sequence_as_it_was(generator, tokens, message):
    sequence = started(generator)
    with pytest.raises(ferrule.InvalidArgumentError, match=message):
        sequence.append(tokens)
    assert sequence.tokens == PROMPT


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"temperature": -1}, "temperature must be 0 or more"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"temperature": 10**400}, "temperature must be .* finite"),
        ({"temperature": "1"}, "temperature is a number"),
        ({"top_k": 2.5}, "top_k is a whole number"),
        ({"top_k": -1}, "top_k cannot be negative"),
        ({"top_p": 0}, "top_p must be above 0 and at most 1"),
        ({"top_p": 90}, "top_p must be above 0 and at most 1"),
        ({"repetition_penalty": 0}, "repetition_penalty must be above 0"),
        ({"seed": 2**64}, "seed is at most"),
        ({"topk": 1}, "did you mean 'top_k'"),
    ],
)
def test_wrong_sampling(generator, keywords, message):
    sequence = started(generator)
    for call in sequence.next, sequence.generate, lambda **keywords: generator.next([sequence], **keywords):
        with pytest.raises(ferrule.InvalidArgumentError, match=message):
            call(**keywords)
    assert sequence.tokens == PROMPT


def test_wrong_calls(generator, folder):
    one, other = started(generator), started(ferrule.Generator(folder, threads=1))
    for call, message in [
        (lambda: generator.next([one, other]), "sequence 1 belongs to another generator"),
        (lambda: generator.next([one, one.fork(), one]), "sequences 0 and 2 are the same one"),
        (lambda: generator.next(one), "a list of sequences, not TokenSequence"),
        (lambda: generator.next([PROMPT]), "item 0 is list"),
        (lambda: generator.next([one], seed=[1, 2]), "one for each of the 1 sequences"),
        (lambda: generator.append([one], [1, 2]), "each sequence takes one token"),
        (lambda: generator.start(PROMPT), "a prompt goes to `append`"),
        (lambda: generator.start({"input_ids": [PROMPT]}), "encoder"),
        (lambda: generator.generate([]), "the prompt is empty"),
        (lambda: generator.generate(PROMPT, -1), "max_new_tokens cannot be negative"),
        (lambda: one.rewind(-1), "cannot be negative"),
        (lambda: one.rewind(1.0), "a whole number"),
        (lambda: one.rewind(5), "4"),
    ]:
        with pytest.raises(ferrule.InvalidArgumentError, match=message):
            call()
    assert one.tokens == PROMPT and generator.next([]) == []


def test_each_sampling_keyword_arrives(generator):
    def text(**keywords):
        return list(generator.generate(PROMPT, 16, stop_tokens=[], **keywords))

    greedy, drawn = MODEL.greedy(PROMPT, 16), text(seed=2**64 - 1)
    assert text() == text(seed=None) == text(temperature=0, seed=1) == text(top_k=1) == text(top_p=1e-6) == greedy
    assert drawn == text(temperature=np.float32(1), seed=np.uint64(2**64 - 1))
    assert len({tuple(each) for each in (greedy, drawn, text(seed=0), text(temperature=5, seed=0))}) == 4
    assert text(temperature=50) != text(temperature=50)
    assert len(set(PROMPT + text(repetition_penalty=1e6))) == len(PROMPT) + 16


def test_a_batch_takes_a_setting_for_each_sequence(generator):
    rows = [started(generator) for _ in range(3)]
    for _ in range(8):
        generator.next(rows, seed=range(3), temperature=[2, 2, 0])
    for row, keywords in zip(rows, [{"seed": 0, "temperature": 2}, {"seed": 1, "temperature": 2}, {}], strict=True):
        assert row.tokens[4:] == list(generator.generate(PROMPT, 8, stop_tokens=[], **keywords))
    generator.append(iter(rows), np.array([7, 8, 9]))
    assert [(len(row), row.tokens[-1]) for row in rows] == [(13, 7), (13, 8), (13, 9)]


# ---- generate ----


def test_generate_works_as_it_is_iterated_and_ends_at_a_stop_token(generator):
    expected, sequence = MODEL.greedy(PROMPT, 6), started(generator)
    tokens = sequence.generate(stop_tokens={expected[-1]})
    assert len(sequence) == 4 and next(tokens) == expected[0] and len(sequence) == 5
    end = expected.index(expected[-1])
    assert list(tokens) == expected[1:end] and sequence.tokens == PROMPT + expected[: end + 1]
    assert list(generator.generate(PROMPT, max_new_tokens=0)) == []


def test_generate_ends_when_it_has_filled_the_context(generator):
    sequence = started(generator)
    assert len(list(sequence.generate(100, stop_tokens=[]))) == 44
    with pytest.raises(ferrule.LimitExceededError):
        next(sequence.generate())


def test_an_encoders_inputs_are_converted_and_need_not_be_kept(tmp_path):
    model = decoders.encoder_decoder(True)
    generator = ferrule.Generator(model.save(tmp_path), threads=1)
    expected = model.greedy([0], 5, PROMPT)
    assert list(generator.generate(inputs={"input_ids": [PROMPT]}, max_new_tokens=5, stop_tokens=[])) == expected
    inputs = {"input_ids": np.array([PROMPT]), "attention_mask": np.ones((1, 4), np.int64)}
    twin = generator.start(inputs).fork()
    inputs["attention_mask"][:, 1:] = 0
    twin.append(generator.start_token)
    assert_close(twin.logits(), model.logits([0], PROMPT)[-1])
    assert generator.summary().startswith("Encoder\n")
    with pytest.raises(ferrule.InvalidArgumentError, match="encoder's inputs"):
        generator.generate()
    with pytest.raises(ferrule.InvalidArgumentError, match="did you mean 'input_ids'"):
        generator.start({"input_id": [PROMPT]})


# ---- Lifetimes ----


def test_sequences_and_sessions_outlive_their_generator(folder):
    generator = ferrule.Generator(folder, threads=1)
    tokens, session = generator.generate(PROMPT, 3, stop_tokens=[]), ferrule.Generator(folder, threads=1).decoder
    del generator
    gc.collect()
    assert list(tokens) == MODEL.greedy(PROMPT, 3)
    assert_close(session.run(["logits"], MODEL.feed(PROMPT))[0][0, -1], MODEL.logits(PROMPT)[-1])


def test_copying_and_pickling(generator):
    sequence = started(generator)
    for twin in copy.copy(sequence), copy.deepcopy(sequence), started(pickle.loads(pickle.dumps(generator))):
        assert [twin.next()] == MODEL.greedy(PROMPT, 1) and sequence.tokens == PROMPT
    with pytest.raises(TypeError, match="send its `tokens`"):
        pickle.dumps(sequence)


# ---- Threads and signals ----


def test_threads_share_a_generator(generator):
    prompt, results = started(generator), {}

    def work(index):
        twin = prompt.fork()
        twin.append(index)
        results[index] = list(twin.generate(8, stop_tokens=[]))

    threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {index: MODEL.greedy([*PROMPT, index], 8) for index in range(4)}


def test_a_cancellation_stops_one_call(generator):
    sequence, other = started(generator), started(generator)
    for call in sequence.next, lambda: list(sequence.generate()), lambda: generator.next([other, sequence]):
        sequence.cancel()
        with pytest.raises(ferrule.CancelledError):
            call()
    other.cancel()
    other.clear_cancel()
    assert generator.next([other, sequence]) == MODEL.greedy(PROMPT, 1) * 2


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    """A generator, and a prompt that it would take minutes to read."""
    model = decoders.decoder("genai", context=2**17, layers=6)
    return ferrule.Generator(model.save(tmp_path_factory.mktemp("slow")), threads=1), [7] * (2**17 - 8)


def once_in_use(sequence, action):
    """Calls `action` on another thread, when a call on the sequence is under way with the GIL released."""

    def watch():
        while True:
            try:
                sequence.tokens  # noqa: B018
            except ferrule.InvalidArgumentError as error:
                if "another thread is using the sequence" in str(error) and len(sequence) == len(PROMPT):
                    return action()

    threading.Thread(target=watch, daemon=True).start()


def press_ctrl_c():
    threading.Event().wait(0.05)  # for the call to put its handler in place
    os.kill(os.getpid(), signal.SIGINT)


def test_another_thread_cancels_a_long_prompt(slow):
    sequence = started(slow[0])
    expected = sequence.fork().next()
    once_in_use(sequence, sequence.cancel)
    with pytest.raises(ferrule.CancelledError):
        sequence.append(slow[1])
    assert sequence.tokens == PROMPT and sequence.next() == expected


@pytest.mark.parametrize("handler_raises", [True, False])
def test_ctrl_c_stops_a_long_prompt(slow, handler_raises):
    sequence = started(slow[0])
    expected = sequence.fork().next()
    before = signal.signal(
        signal.SIGINT, signal.default_int_handler if handler_raises else lambda *_: sequence.cancel()
    )
    try:
        once_in_use(sequence, press_ctrl_c)
        with pytest.raises(KeyboardInterrupt if handler_raises else ferrule.CancelledError):
            sequence.append(slow[1])
    finally:
        signal.signal(signal.SIGINT, before)
    assert sequence.tokens == PROMPT and sequence.next() == expected
