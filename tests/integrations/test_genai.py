"""onnxruntime-genai generates the same text with the plug-in as without it."""

import copy
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import decoders
import manual
import numpy as np
import onnx
import onnxruntime_genai as og
import pytest
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from support import ROOT, assert_close

import ferrule

NAME = ferrule.ort.get_ep_name()
ROOM, PAD, END = 160, 0, 2
TOLERANCE = 1e-4
SHARING = pytest.mark.parametrize("shares", [True, False], ids=["one buffer", "two buffers"])


@pytest.fixture(scope="module", autouse=True)
def registered():
    og.register_execution_provider_library("ferrule", ferrule.ort.get_library_path())


def open_model(folder, plugin, **options):
    """With the plug-in, it is an error if a node is left to ONNX Runtime, unless `exclude_ops` is given."""
    config, settings = og.Config(str(folder)), {"intra_op_num_threads": 2}
    if plugin:
        config.append_provider(NAME)
        for name, value in options.items():
            config.set_provider_option(NAME, name, str(value))
        settings["session.disable_cpu_ep_fallback"] = "0" if "exclude_ops" in options else "1"
    config.overlay(json.dumps({"model": {"decoder": {"session_options": settings}}}))
    return og.Model(config)


def open_both(decoder, folder):
    decoder.save(folder)
    return open_model(folder, plugin=True), open_model(folder, plugin=False)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return open_both(decoders.decoder("genai"), tmp_path_factory.mktemp("genai"))


def spelled_out(form):
    """A plain export, with the configuration that onnxruntime-genai needs."""
    decoder = decoders.decoder(form)
    config = copy.deepcopy(decoders.decoder("genai", kv_heads=decoder.sizes.kv_heads).files["genai_config.json"])
    config["search"]["past_present_share_buffer"] = False
    decoder.files["genai_config.json"] = config
    return decoder


def text(count, seed=0):
    return np.random.default_rng(seed).integers(END + 1, decoders.Sizes.vocabulary, count, dtype=np.int32)


def start(model, shares, **search):
    params = og.GeneratorParams(model)
    length = search.pop("max_length", ROOM)
    params.set_search_options(min_length=length, max_length=length, past_present_share_buffer=shares, **search)
    return og.Generator(model, params)


def generate(generator, count):
    """Gives the logits from which each token was chosen."""
    logits = []
    for _ in range(count):
        logits.append(generator.get_logits().copy())
        generator.generate_next_token()
    return logits


def assert_alike(models, use):
    got, expected = map(use, models)
    assert_close(got, expected, TOLERANCE)


def conversation(model, shares, seed=0):
    """A prompt, an answer that crosses 64 positions, a second turn, and another answer to a part of that turn."""
    generator = start(model, shares)
    generator.append_tokens(text(57, seed))
    logits = [*generate(generator, 12), generator.get_logits().copy()]  # with two buffers, no token may be left unread
    generator.append_tokens(text(19, seed + 1))
    logits += [*generate(generator, 5), generator.get_logits().copy()]
    generator.rewind_to(75)
    generator.append_tokens(text(3, seed + 2))
    return [*logits, *generate(generator, 5), generator.get_sequence(0).copy()]


@SHARING
@pytest.mark.parametrize("sizes", [{}, {"window": 9}, {"heads": 3, "kv_heads": 1, "head_size": 32}], ids=str)
def test_a_conversation(tmp_path, sizes, shares):
    assert_alike(open_both(decoders.decoder("genai", **sizes), tmp_path), lambda model: conversation(model, shares))


def test_a_cache_of_the_windows_size(tmp_path):
    """The model builder gives one to each sliding-window layer. Old positions leave it, so there is no rewinding."""
    decoder = decoders.decoder("genai", window=9)
    first = next(each for each in decoder.model.graph.node if each.op_type == "GroupQueryAttention")
    first.attribute.append(onnx.helper.make_attribute("sliding_window_cache", 1))
    for port in [*decoder.model.graph.input, *decoder.model.graph.output]:
        if ".0." in port.name:
            port.type.tensor_type.shape.dim[2].dim_param = "sliding"
    window = {"window_size": 9, "layers": [0], "slide_key_value_cache": False, "slide_inputs": False}
    decoder.files["genai_config.json"]["model"]["decoder"]["sliding_window"] = window

    def talk(model):
        generator, logits = start(model, True), []
        for turn in range(2):
            generator.append_tokens(text(41, turn))
            logits += [*generate(generator, 30), generator.get_logits().copy()]
        return logits

    assert_alike(open_both(decoder, tmp_path), talk)


def test_the_configuration_file_can_name_the_plugin(tmp_path, models):
    decoder = decoders.decoder("genai")
    settings = {"provider_options": [{NAME: {}}], "session.disable_cpu_ep_fallback": "1"}
    decoder.files["genai_config.json"]["model"]["decoder"]["session_options"] = settings
    assert_alike([og.Model(str(decoder.save(tmp_path))), models[1]], lambda model: conversation(model, True))


@pytest.mark.parametrize("form", ["plain", "gpt2"])
def test_a_conversation_with_a_plain_export(tmp_path, form):
    assert_alike(open_both(spelled_out(form), tmp_path), lambda model: conversation(model, False))


@SHARING
@pytest.mark.parametrize("kept", ["GroupQueryAttention", "Sigmoid"])
def test_a_conversation_when_onnxruntime_keeps_a_node_of_each_layer(tmp_path, kept, shares):
    folder = decoders.decoder("genai", heads=8, head_size=32).save(tmp_path)
    models = open_model(folder, plugin=True, exclude_ops=kept), open_model(folder, plugin=False)
    assert_alike(models, lambda model: conversation(model, shares))


@SHARING
def test_the_cache_fills_to_its_end(models, shares):
    def fill(model):
        generator = start(model, shares, max_length=40)
        generator.append_tokens(text(1))
        logits = generate(generator, 39)
        assert generator.is_done()
        return [*logits, generator.get_sequence(0).copy()]

    assert_alike(models, fill)


def padded_batch(model, shares, left):
    prompts = np.full((3, 21), PAD, np.int32)
    for row, length in enumerate([21, 4, 13]):
        prompts[row, slice(-length, None) if left else slice(length)] = text(length, row)
    generator = start(model, shares, batch_size=len(prompts))
    generator.append_tokens(prompts)
    return [*generate(generator, 10), *(generator.get_sequence(row).copy() for row in range(len(prompts)))]


@SHARING
def test_a_batch_with_padding(models, shares):
    assert_alike(models, lambda model: padded_batch(model, shares, left=False))


@pytest.mark.parametrize("left", [False, True], ids=["on the right", "on the left"])
def test_a_batch_with_padding_in_a_plain_export(tmp_path, left):
    assert_alike(open_both(spelled_out("plain"), tmp_path), lambda model: padded_batch(model, False, left))


@pytest.mark.parametrize("rows", [1, 2])
def test_beam_search(models, rows):
    def search(model):
        generator = start(model, False, max_length=24, batch_size=rows, num_beams=3, num_return_sequences=3)
        prompts = text((rows, 7))
        prompts[1:, 5:] = PAD
        generator.append_tokens(prompts)
        while not generator.is_done():
            generator.generate_next_token()
        return [generator.get_sequence(beam).copy() for beam in range(3 * rows)]

    assert_alike(models, search)


def test_generators_of_one_model_on_several_threads(models):
    hosted, alone = models
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda seed: conversation(hosted, True, seed), range(3)))
    for seed, answer in enumerate(answers):
        assert_close(answer, conversation(alone, True, seed), TOLERANCE)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_model(tmp_path, bits):
    """An activation that is nearly a tie may round the other way, so now and then a position differs a little."""
    decoder = decoders.decoder("genai")
    ops = ("MatMul", "Gather") if bits == 4 else ("MatMul",)
    tool = MatMulNBitsQuantizer(decoder.model, bits, 32, is_symmetric=True, accuracy_level=4, op_types_to_quantize=ops)
    tool.process()
    decoder.files["model.onnx"] = tool.model.model
    assert "MatMul" not in {each.op_type for each in tool.model.model.graph.node}

    def read(model, seed):
        generator, logits = start(model, True), []
        for piece in np.split(text(6, seed), [4, 5]):
            generator.append_tokens(piece)
            logits.append(generator.get_logits().copy())
        return np.concatenate(logits)

    got, expected = (np.array([read(model, seed) for seed in range(9)]) for model in open_both(decoder, tmp_path))
    errors = np.abs(got - expected).max(-1) / np.abs(expected).max()
    assert np.median(errors) < TOLERANCE and errors.max() < 0.05


def test_a_step_needs_no_memory_for_the_room_in_the_cache(tmp_path):
    room = 1 << 14
    decoder = decoders.decoder("genai", context=room)
    one_cache_bytes = decoder.sizes.kv_heads * room * decoder.sizes.head_size * 4
    generator = start(open_model(decoder.save(tmp_path), True, run_bytes=one_cache_bytes // 2), True, max_length=room)
    generator.append_tokens(text(5))
    logits = generate(generator, 4)
    assert_close(np.concatenate(logits)[:, 0], decoder.logits(generator.get_sequence(0))[4:-1], TOLERANCE)


@pytest.mark.parametrize("order", ["onnxruntime, og", "og, onnxruntime"])
def test_onnxruntime_uses_the_plugin_in_the_same_process(tmp_path, order):
    """Each package has its own copy of ONNX Runtime, and both load the one plug-in."""
    script = f"""
import decoders, ferrule, onnxruntime, onnxruntime_genai as og
from plugin_host import open_alone
from support import assert_close
from test_genai import NAME, TOLERANCE, assert_alike, conversation, open_both
for package in {order}:
    package.register_execution_provider_library("ferrule", ferrule.ort.get_library_path())
decoder = decoders.decoder("genai")
models, feed = open_both(decoder, {str(tmp_path)!r}), decoder.feed([5, 6, 7])
session = onnxruntime.InferenceSession(decoder.model.SerializeToString(), providers=[NAME], enable_fallback=False)
assert session.get_providers()[0] == NAME
for _ in range(2):
    assert_close(session.run(None, feed), open_alone(decoder.model).run(None, feed), TOLERANCE)
    assert_alike(models, lambda model: conversation(model, True))
"""
    paths = f"import sys; sys.path += {[str(ROOT / 'tests' / each) for each in ('python', 'integrations')]}"
    result = subprocess.run([sys.executable, "-c", paths + script], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", manual.pages_needing("onnxruntime_genai"), ids=lambda page: page.name)
def test_the_manuals_examples(page, tmp_path):
    manual.run_page(page, tmp_path, "onnxruntime_genai")
