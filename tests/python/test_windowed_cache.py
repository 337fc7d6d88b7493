"""GroupQueryAttention's `sliding_window_cache`, which onnxruntime-genai's builder sets on every windowed layer."""

import numpy as np
import onnx
import pytest
from decoders import decoder
from gpu_support import open_on_gpu
from single_op import MICROSOFT, check_refused, i32
from support import assert_close, make_model, node, open_session, random, run_onnxruntime, run_whole

import ferrule

WINDOW, SIZE = 5, 16


def windowed_model(dtype=np.float32, counted=False):
    inputs = {"q": (dtype, ["batch", "count", 8 * SIZE]), "last": (np.int32, ["batch"]), "total": (np.int32, [])}
    inputs |= dict.fromkeys("kv", (dtype, ["batch", 2, "room", SIZE]))
    inputs |= {"counts": (np.int32, ["batch"])} if counted else {}
    names = ["q", "", "", "k", "v", "last", "total", "cos", "sin"] + ([""] * 7 + ["counts"] if counted else [])
    attributes = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "local_window_size": WINDOW}
    layer = node("GroupQueryAttention", names, "y k2 v2", domain=MICROSOFT, sliding_window_cache=1, **attributes)
    angles = 3 * random(200, SIZE // 2)
    tables = {"cos": np.cos(angles).astype(dtype), "sin": np.sin(angles).astype(dtype)}
    return make_model([layer], inputs, dict.fromkeys(["y", "k2", "v2"], (dtype, None)), tables)


def resident(length, room):
    """How many positions the cache holds, by the operator's schema."""
    step = room - WINDOW + 1
    return length if length <= room else length - step * -((room - length) // step)


def check_steps(run, model, room, steps, tolerance=1e-5):
    """Each step is its length and each row's new tokens. Ferrule and ONNX Runtime each read their own presents."""
    dtype = onnx.helper.tensor_dtype_to_np_dtype(model.graph.input[0].type.tensor_type.elem_type)
    lengths = np.zeros(len(steps[0][1]), np.int32)
    got, expected = ([None, *np.zeros((2, len(lengths), 2, room, SIZE), dtype)] for _ in range(2))
    for seed, (count, counts) in enumerate(steps):
        lengths += counts
        feed = {"q": random(len(lengths), count, 8 * SIZE, seed=seed, dtype=dtype), "last": lengths - 1}
        feed["total"] = np.array(lengths.max(), np.int32)
        feed |= {"counts": i32(*counts)} if model.graph.input[-1].name == "counts" else {}
        got = run(feed | {"k": got[1], "v": got[2]})
        expected = run_onnxruntime(model, feed | {"k": expected[1], "v": expected[2]})
        for row, length in enumerate(lengths):
            assert_close(got[0][row, : counts[row]], expected[0][row, : counts[row]], tolerance)
            for ours, theirs in zip(got[1:], expected[1:], strict=True):
                assert_close(*(each[row, :, : resident(length, room)] for each in (ours, theirs)), tolerance)


ONE_ROW = [(count, [count]) for count in (3, 1, 1, 1, 1, 1, 1, 1, 4, 23, 1, 1)]
PADDED_PROMPT = [(13, [13, 2, 7])] + [(1, [1, 1, 1])] * 7
CHUNKS = [(4, [4, 1]), (4, [4, 0]), (4, [3, 4]), (1, [0, 1]), (11, [11, 5]), (4, [2, 4])]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("room", [WINDOW, WINDOW + 3])
@pytest.mark.parametrize("steps", [ONE_ROW, CHUNKS], ids=["one row", "chunks"])
def test_the_cache_evicts_as_onnxruntimes_does(backend, room, steps):
    model = windowed_model(counted=steps is CHUNKS)
    session = open_session(model, backends=[backend], require_full=True)
    check_steps(lambda feed: session.run(None, feed), model, room, steps)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_padded_prompt_stores_only_its_tokens(backend):
    """ONNX Runtime needs `query_seqlens` to be told so."""
    session = open_session(windowed_model(), backends=[backend], require_full=True)

    def run(feed):
        return session.run(None, {name: array for name, array in feed.items() if name != "counts"})

    check_steps(run, windowed_model(counted=True), WINDOW + 1, PADDED_PROMPT)


def test_a_float16_cache_evicts():
    model = windowed_model(np.float16)
    check_steps(lambda feed: run_whole("cpu", model, feed), model, WINDOW + 2, ONE_ROW, 3e-3)


def test_a_cache_evicts_on_a_gpu():
    model = windowed_model()
    session = open_on_gpu(model)
    check_steps(lambda feed: session.run(None, feed), model, WINDOW + 1, [(4, [4])] * 3)


def test_the_plain_evaluation_evicts():
    """With every input a weight, the node is folded."""

    def run(feed):
        folded = windowed_model()
        folded.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in feed.items())
        del folded.graph.input[:]
        return run_whole("cpu", folded, {})

    check_steps(run, windowed_model(), WINDOW + 2, ONE_ROW)


def test_a_cache_evicts_in_place_and_one_engine_serves_every_step():
    model = windowed_model()
    session = open_session(model, backends=["cpu"])

    def run(feed):
        binding = session.io_binding()
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("y")
        for name in "kv":
            binding.bind_output(f"{name}2", "cpu", 0, np.float32, feed[name].shape, feed[name].ctypes.data)
        session.run_with_iobinding(binding)
        return [binding.copy_outputs_to_cpu()[0], feed["k"], feed["v"]]

    check_steps(run, model, WINDOW + 2, [(1, [1])] * 14)
    assert session.stats()["compiles"] <= 2


def test_a_cache_that_is_smaller_than_the_window_is_an_error():
    inputs = [*[random(1, 1, SIZE)] * 3, *[random(1, 1, WINDOW - 1, SIZE)] * 2, i32(0), np.int32(1)]
    attributes = {"num_heads": 1, "kv_num_heads": 1, "local_window_size": WINDOW, "sliding_window_cache": 1}
    check_refused("GroupQueryAttention", inputs, "room for a window", domain=MICROSOFT, outputs=3, **attributes)


def test_a_generator_keeps_every_position_and_can_rewind(tmp_path):
    plain, windowed = decoder("genai", window=WINDOW), decoder("genai", window=WINDOW)
    for layer in windowed.model.graph.node:
        if layer.op_type == "GroupQueryAttention":
            layer.attribute.append(onnx.helper.make_attribute("sliding_window_cache", 1))
    tokens = list(range(3, 40))
    sequence = ferrule.Generator(windowed.save(tmp_path), threads=1).start()
    sequence.append(tokens)
    assert_close(sequence.logits(), plain.logits(tokens)[-1], 1e-4)
    sequence.rewind(11)
    sequence.append([7])
    assert_close(sequence.logits(), plain.logits([*tokens[:11], 7])[-1], 1e-4)
