"""Outputs that are bound to the caller's memory, in Ferrule's I/O binding and in ONNX Runtime's with the plug-in."""

import decoders
import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from plugin_host import groups, open_alone, open_hosted
from support import assert_close, make_model, node, random

import ferrule

HOSTS = pytest.mark.parametrize("package", [ferrule, onnxruntime], ids=["ferrule", "plug-in"])
TOLERANCE = 1e-4
UNUSED = np.float32(np.nan)


def open_with(package, model, **options):
    if package is ferrule:
        return ferrule.InferenceSession(model, **options)
    session = open_hosted(model, **options)
    assert [len(group) for group in groups(session)] == [len(model.graph.node)]
    return session


def run_over_inputs(package, session, feed, places):
    """`places` names the input that each output is bound over, or None. Gives the outputs, and changes the feed."""
    binding, values = session.io_binding(), {k: package.OrtValue.ortvalue_from_numpy(v) for k, v in feed.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for name, place in places.items():
        if place:
            binding.bind_ortvalue_output(name, values[place])
        else:
            binding.bind_output(name)
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


# ---- One buffer as past and present ----


def pasts_of(decoder):
    return [each.name for each in decoder.model.graph.input if each.name.startswith("past")]


def decode_in_place(package, session, decoder, room, lengths, unused):
    """A prompt that is padded to the longest of `lengths`, then single tokens. Gives the logits and the caches."""
    s, rows, count = decoder.sizes, len(lengths), max(lengths)
    caches = {name: np.full((rows, s.kv_heads, room, s.head_size), unused) for name in pasts_of(decoder)}
    places = {"logits": None} | {name.replace("past_key_values", "present"): name for name in caches}
    mask, tokens, logits = np.arange(count) < np.c_[lengths], np.random.default_rng(0), []
    for step in range(6):
        ids = tokens.integers(s.vocabulary, size=(rows, 1 if step else count))
        feed = {"input_ids": ids, "attention_mask": mask.astype(np.int64)} | caches
        logits.append(run_over_inputs(package, session, feed, places)[0])
        mask = np.c_[mask, np.ones(rows, bool)]
    logits[0] = logits[0][mask[:, :count]]
    return logits, list(caches.values())


@HOSTS
@pytest.mark.parametrize("compile_mode", ["strict", "frozen"])
@pytest.mark.parametrize("lengths", [[61], [3, 9, 7]], ids=str)
def test_a_cache_gains_its_new_positions_and_nothing_else(package, compile_mode, lengths):
    """The run may not have the memory for a copy of one cache, and the NaNs in the room neither spread nor change."""
    decoder, room = decoders.decoder("genai"), 1 << 14
    run_bytes = decoder.sizes.kv_heads * room * decoder.sizes.head_size * UNUSED.nbytes // 2
    session = open_with(package, decoder.model, compile_mode=compile_mode, run_bytes=run_bytes, threads=2)
    logits, caches = decode_in_place(package, session, decoder, room, lengths, UNUSED)
    expected = decode_in_place(onnxruntime, open_alone(decoder.model), decoder, 80, lengths, np.float32(0))
    assert_close(logits, expected[0], TOLERANCE)
    for cache, expected_cache in zip(caches, expected[1], strict=True):
        for row, length in enumerate(lengths):
            assert_close(cache[row, :, : length + 5], expected_cache[row, :, : length + 5], TOLERANCE)
        assert np.isnan(cache[:, :, max(lengths) + 5 :]).all()


@HOSTS
def test_a_cache_that_has_no_room_left_is_an_error_and_stays_as_it_was(package):
    decoder = decoders.decoder("genai")
    past = [random(1, 2, 4, 16, seed=seed) for seed in range(4)]
    feed = decoder.feed([7], [each.copy() for each in past])
    places = {"logits": None} | {name.replace("past_key_values", "present"): name for name in pasts_of(decoder)}
    with pytest.raises(Exception, match=r"1, ?2, ?5, ?16"):
        run_over_inputs(package, open_with(package, decoder.model), feed, places)
    np.testing.assert_array_equal([feed[name] for name in pasts_of(decoder)], past)


@HOSTS
def test_a_scattered_cache_is_written_in_place(package):
    feed = {"past": random(2, 2, 1 << 13, 8), "new": random(2, 2, 3, 8, seed=1), "at": np.int64([5, 700])}
    model = make_model([node("TensorScatter", "past new at", "present")], feed, "present", opset=24)
    expected = feed["past"].copy()
    expected[0, :, 5:8], expected[1, :, 700:703] = feed["new"]
    session = open_with(package, model, run_bytes=expected.nbytes // 2)
    run_over_inputs(package, session, feed, {"present": "past"})
    np.testing.assert_array_equal(feed["past"], expected)


# ---- Other outputs that lie over inputs ----


@HOSTS
def test_a_past_that_something_else_reads_is_read_before_it_changes(package):
    feed = {name: random(1, 1, 32, seed=seed) for seed, name in enumerate("qkv")}
    feed |= {name: random(1, 2, 8, 16, seed=seed) for seed, name in enumerate(["keys", "values"])}
    feed |= {"last": np.int32([3]), "total": np.array(4, np.int32)}
    heads = {"num_heads": 2, "kv_num_heads": 2}
    step = node("GroupQueryAttention", list(feed), "y new_keys new_values", domain="com.microsoft", **heads)
    nodes = [step, node("ReduceMax", "y", "top"), node("Mul", "keys top", "scaled")]
    model = make_model(nodes, feed, "scaled new_keys new_values")
    expected = open_alone(model).run(None, feed)
    places = {"scaled": None, "new_keys": "keys", "new_values": "values"}
    got = run_over_inputs(package, open_with(package, model), feed, places)
    assert_close([each[:, :, :4] for each in got], [each[:, :, :4] for each in expected])


@HOSTS
def test_a_state_is_bound_as_an_input_and_as_an_output(package):
    """The last step writes the new state while it reads the old one, which ONNX Runtime's nodes do apart."""
    state, weight = random(200, 200), random(200, 200, seed=1)
    nodes = [node("MatMul", "state w", "mixed"), node("Relu", "mixed", "next")]
    model = make_model(nodes, {"state": state}, "next", {"w": weight})
    expected = np.maximum(state.astype(np.float64) @ weight, 0)
    run_over_inputs(package, open_with(package, model), {"state": state}, {"next": "state"})
    assert_close(state, expected)


@HOSTS
def test_two_outputs_each_lie_over_the_input_of_the_other(package):
    a, b, weight = (random(50, 50, seed=seed) for seed in range(3))
    nodes = [node("MatMul", "a w", "x"), node("MatMul", "x b", "y")]
    model = make_model(nodes, {"a": a, "b": b}, "x y", {"w": weight})
    x = a.astype(np.float64) @ weight
    expected = [x, x @ b]
    run_over_inputs(package, open_with(package, model), {"a": a, "b": b}, {"x": "b", "y": "a"})
    assert_close([b, a], expected)


# ---- Ferrule's own binding ----


@pytest.mark.parametrize("form", ["genai", "plain"])
def test_the_presents_of_one_step_are_the_pasts_of_the_next(form):
    decoder, tokens = decoders.decoder(form), [5, 9, 33, 4, 71, 20]
    session, presents, logits = ferrule.InferenceSession(decoder.model), [], []
    binding = session.io_binding()
    for port in session.get_outputs():
        binding.bind_output(port.name)
    for piece in np.split(tokens, [3, 4, 5]):
        for name, array in decoder.feed(piece, [each.numpy() for each in presents]).items():
            binding.bind_cpu_input(name, array)
        for name, present in zip(pasts_of(decoder), presents, strict=False):
            binding.bind_ortvalue_input(name, present)
        kept = [(each, each.numpy().copy()) for each in presents]
        session.run_with_iobinding(binding)
        assert all(np.array_equal(value.numpy(), before) for value, before in kept)
        step_logits, *presents = binding.get_outputs()
        logits.append(step_logits.numpy()[0])
    assert_close(np.concatenate(logits), decoder.logits(tokens), TOLERANCE)


def test_bound_inputs_and_outputs_are_not_copied():
    x = random(1 << 18)
    session = ferrule.InferenceSession(make_model([node("Neg", "x", "y")], {"x": x}, "y"), run_bytes=x.nbytes // 2)
    binding, y = session.io_binding(), ferrule.OrtValue.ortvalue_from_shape_and_type(x.shape, np.float32)
    binding.bind_cpu_input("x", x)
    binding.bind_ortvalue_output("y", y)
    x[0] = 5
    session.run_with_iobinding(binding)
    assert binding.get_outputs() == [y]
    np.testing.assert_array_equal(y.numpy(), -x)


@pytest.mark.parametrize(
    "place",
    [np.zeros(3, ml_dtypes.bfloat16), np.zeros(3, object), np.zeros(13, np.uint8)[1:].view(np.float32)],
    ids=["bfloat16", "strings", "misaligned"],
)
def test_an_output_is_copied_to_memory_that_the_library_cannot_write(place):
    x = np.array(["a", "bc", ""], object) if place.dtype == object else np.arange(3).astype(place.dtype)
    session = ferrule.InferenceSession(make_model([node("Identity", "x", "y")], {"x": x}, "y"))
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_ortvalue_output("y", ferrule.OrtValue.ortvalue_from_numpy(place))
    session.run_with_iobinding(binding)
    assert place.tolist() == x.tolist()


def test_an_output_is_not_written_to_an_array_that_is_read_only():
    x = np.frombuffer(bytes(12), np.float32)
    session = ferrule.InferenceSession(make_model([node("Exp", "x", "y")], {"x": x}, "y"))
    with pytest.raises(ferrule.InvalidArgumentError, match="output 'y' is bound to an array that is read-only"):
        run_over_inputs(ferrule, session, {"x": x}, {"y": "x"})
    assert not x.any()


def test_a_binding_serves_again_after_its_run_was_terminated():
    x, options = random(3), ferrule.RunOptions()
    session = ferrule.InferenceSession(make_model([node("Neg", "x", "y")], {"x": x}, "y"))
    binding, options.terminate = session.io_binding(), True
    binding.bind_cpu_input("x", x)
    binding.bind_output("y")
    with pytest.raises(ferrule.CancelledError):
        session.run_with_iobinding(binding, options)
    options.terminate = False
    session.run_with_iobinding(binding, options)
    assert_close(binding.copy_outputs_to_cpu(), [-x])
