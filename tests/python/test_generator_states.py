"""Models whose state is more than keys and values that grow: recurrences, caches with room, rotations that switch."""

from types import SimpleNamespace

import numpy as np
import pytest
from generator_support import Text, make, open_generator, run_program, tokens_of
from support import assert_close, make_graph, make_model, node, random, run_onnxruntime

import ferrule


def test_a_recurrent_state_is_rewound_by_reading_again(tmp_path):
    """The state is the sum of the embeddings so far, as in the hybrid models that have one beside their keys."""
    nodes = [
        node("Gather", "table input_ids", "x"),
        node("ReduceSum", "x one", "added"),
        node("Add", "past.0.recurrent added", "present.0.recurrent"),
        node("MatMul", "present.0.recurrent head", "logits"),
    ]
    state, weights = (np.float32, ["batch", 1, 8]), {"table": random(97, 8), "head": random(8, 97), "one": [1]}
    inputs = {"input_ids": (np.int32, ["batch", "count"]), "past.0.recurrent": state}
    model = make_model(nodes, inputs, {"logits": (np.float32, ["batch", 1, 97]), "present.0.recurrent": state}, weights)
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    generator = ferrule.Generator(tmp_path)
    sequence = generator.start()
    sequence.append(tokens_of(20))
    twin = sequence.fork()
    twin.rewind(7)
    sequence.rewind(7)
    generator.append([sequence, twin], [1, 2])
    generator.append([twin, sequence], [3, 4])
    for each in (sequence, twin):
        feed = {"input_ids": np.int32([each.tokens]), "past.0.recurrent": np.zeros((1, 1, 8), np.float32)}
        assert_close(each.logits(), run_onnxruntime(model, feed)[0][0, 0])


def switching_model(length):
    """As onnxruntime-genai builds Phi-3 for long contexts: a text of more than `length` tokens is rotated otherwise."""
    model = make("genai", layers=1)
    graph = model.model.graph
    (attention,) = (each for each in graph.node if each.op_type == "GroupQueryAttention")
    cos, sin = attention.input[7:9]
    branches = {
        branch: make_graph(
            [node("Identity", table, f"{branch}{i}") for i, table in enumerate(tables)],
            {},
            {f"{branch}{i}": (np.float32, None) for i in range(2)},
        )
        for branch, tables in [("then_branch", (sin, cos)), ("else_branch", (cos, sin))]
    }
    attention.input[7:9] = "cos", "sin"
    for each in [
        node("If", "is_long", "cos sin", **branches),
        node("Greater", "mask_length switch", "is_long"),
        node("Gather", "mask_shape one", "mask_length"),
        node("Shape", "attention_mask", "mask_shape"),
        node("Constant", "", "one", value_int=1),
        node("Constant", "", "switch", value_int=length),
    ]:
        graph.node.insert(0, each)
    return model


@pytest.mark.parametrize("place", ["paged", "dense"])
def test_a_text_is_read_again_where_its_rotation_switches(place, tmp_path):
    model = switching_model(64)
    generator = open_generator(model, tmp_path, place)
    assert generator.describe()["ragged_batches"]
    Text(model, generator, tokens_of(90)).check()
    run_program(model, generator, 1, 40)


def scattering_model(room):
    """ONNX's own form of a cache with room: TensorScatter writes it, and Attention is told how much is filled."""
    nodes = [
        node("Gather", "table input_ids", "x"),
        node("Unsqueeze", "x one", "h"),
        node("TensorScatter", "past.0.key h write_indices", "present.0.key"),
        node("Neg", "h", "v"),
        node("TensorScatter", "past.0.value v write_indices", "present.0.value"),
        node("Attention", ["h", "present.0.key", "present.0.value", "", "", "", "nonpad_kv_seqlen"], "y", is_causal=1),
        node("Squeeze", "y one", "z"),
        node("MatMul", "z head", "logits"),
    ]
    cache, lengths = (np.float32, ["batch", 1, room, 8]), (np.int64, ["batch"])
    inputs = {"input_ids": (np.int64, ["batch", "count"]), "write_indices": lengths, "nonpad_kv_seqlen": lengths}
    inputs |= {"past.0.key": cache, "past.0.value": cache}
    outputs = {"logits": (np.float32, ["batch", "count", 97]), "present.0.key": cache, "present.0.value": cache}
    model = make_model(nodes, inputs, outputs, {"table": random(97, 8), "head": random(8, 97), "one": [1]}, 24)

    def logits(tokens, _source):
        x = random(97, 8).astype(np.float64)[tokens]
        weights = np.exp(x @ x[-1] / 8**0.5)
        return [-weights @ x / weights.sum() @ random(8, 97)]

    return SimpleNamespace(model=model, logits=logits)


@pytest.mark.parametrize("room", [200, "room"])
def test_a_cache_with_room_is_shared_by_forks_and_written_in_place(room, tmp_path):
    model = scattering_model(room)
    (tmp_path / "model.onnx").write_bytes(model.model.SerializeToString())
    generator = ferrule.Generator(tmp_path, threads=1)
    assert generator.context_length == (200 if room == 200 else None)
    for seed in range(3):
        run_program(model, generator, seed, 40)
