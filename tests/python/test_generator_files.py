"""What a generator opens: folders, configuration files, and graphs as different exporters spell them."""

import json

import numpy as np
import onnx
import pytest
from decoders import decoder, encoder_decoder
from onnx import numpy_helper
from support import ROOT, assert_close, make_model, node, random, run_onnxruntime

import ferrule

PROMPT, SOURCE = [5, 9, 14, 3, 60], [8, 9, 10]


def check(path, model, **options):
    """Gives the generator, once it has read a prompt and a token as ONNX Runtime does with the model as it was made."""
    generator = ferrule.Generator(path, threads=1, **options)
    source = SOURCE if generator.encoder else None
    sequence = generator.start(source and {"input_ids": np.array([source])})
    sequence.append(PROMPT)
    sequence.next()
    assert_close(sequence.logits(), model.logits(sequence.tokens, source)[-1], 2e-5)
    return generator


def edited(folder, form, edit):
    """Saves the model after `edit` has changed its graph, and gives it as it was."""
    model = decoder(form, layers=1)
    changed = onnx.load_from_string(model.model.SerializeToString())
    edit(changed.graph)
    onnx.save(changed, model.save(folder) / "model.onnx")
    return model


def rename(graph, new_name):
    names = {each.name: new_name(each.name) for each in [*graph.input, *graph.output]}
    for each in [*graph.input, *graph.output]:
        each.name = names[each.name]
    for each in graph.node:
        each.input[:] = [names.get(name, name) for name in each.input]
        each.output[:] = [names.get(name, name) for name in each.output]


def dims_of(graph, prefix):
    return [each.type.tensor_type.shape.dim for each in [*graph.input, *graph.output] if each.name.startswith(prefix)]


# ---- Folders ----


def test_a_folder_its_model_and_a_bundle_all_open(tmp_path, monkeypatch):
    model = decoder("genai")
    folder = model.save(tmp_path / "modèle 1")
    ferrule.InferenceSession(folder / "model.onnx").save(folder / "saved.ferrule")
    monkeypatch.chdir(folder)
    for path in [folder, f"{folder}/", folder / "model.onnx", folder / "saved.ferrule", ".", "model.onnx"]:
        generator = check(path, model)
        assert (generator.stop_tokens, generator.context_length, generator.vocabulary_size) == ((2,), 512, 97)
        assert generator.folder.samefile(folder)


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize("ending", ["", "_q4"])
def test_graphs_may_be_in_a_subfolder_and_have_an_ending(merged, ending, tmp_path):
    model = encoder_decoder(merged, layers=1)
    model.save(tmp_path / "onnx")
    (tmp_path / "onnx/config.json").rename(tmp_path / "config.json")
    graphs = [path.rename(path.with_stem(path.stem + ending)) for path in sorted(tmp_path.glob("onnx/*.onnx"))]
    for path in graphs[:-1] + ([] if ending and not merged else [tmp_path, tmp_path / "onnx"]):
        generator = check(path, model)
        assert generator.start_token == 0
        assert generator.folder.samefile(tmp_path)


def test_links_as_in_the_hugging_face_cache_are_followed(tmp_path):
    model = decoder("genai")
    (tmp_path / "snapshot").mkdir()
    for number, path in enumerate(sorted(model.save(tmp_path / "blobs").iterdir())):
        (tmp_path / "snapshot" / path.name).symlink_to(path.rename(path.with_name(str(number))))
    assert check(tmp_path / "snapshot", model).stop_tokens == (2,)


def test_a_folder_without_one_clear_model_says_so(tmp_path):
    with pytest.raises(ferrule.FileError, match="No such file"):
        ferrule.Generator(tmp_path / "absent")
    with pytest.raises(ferrule.InvalidArgumentError, match=r"has no \.onnx"):
        ferrule.Generator(tmp_path)
    model = decoder("plain")
    onnx.save(model.model, tmp_path / "a.onnx")
    check(tmp_path, model)
    onnx.save(model.model, tmp_path / "b.onnx")
    with pytest.raises(ferrule.InvalidArgumentError, match=r"several models.*'a\.onnx' 'b\.onnx'"):
        ferrule.Generator(tmp_path)


@pytest.mark.parametrize(
    ("missing", "words"),
    [
        ("encoder_model.onnx", "no encoder_model.onnx"),
        ("decoder_model.onnx", "decoder_model.onnx beside it"),
        ("decoder_with_past_model.onnx", "takes no past"),
    ],
)
def test_a_missing_graph_is_named(missing, words, tmp_path):
    (encoder_decoder(False).save(tmp_path) / missing).unlink()
    with pytest.raises(ferrule.Error, match=words):
        ferrule.Generator(tmp_path)


# ---- Configuration ----


@pytest.mark.parametrize(
    ("text", "stop_tokens", "context_length"),
    [
        ('\ufeff{\r\n\t"eos_token_id": [7, 8],\r\n\t"n_positions": 40\r\n}\r\n', (7, 8), 40),
        ('{"eos_token_id": null, "max_position_embeddings": null, "n_positions": 40.0}', (), 40),
        ('{"a": [NaN, -Infinity], "b": "\\" NaN", "eos_token_id": 7, "max_position_embeddings": Infinity}', (7,), None),
        ('{"eos_token_id": -1, "max_position_embeddings": 1000000000000000019884624838656}', (), None),
        ('{"eos_token_id": [7], "text_config": {"eos_token_id": 8, "max_position_embeddings": 40}}', (7,), 40),
        ('{"num_key_value_heads": [2, 4], "head_dim": "auto", "max_seq_len": "40"}', (), 40),
        ('{"n_positions": 512, "relative_attention_num_buckets": 32}', (), None),
    ],
)
def test_configurations_as_they_are_really_saved(text, stop_tokens, context_length, tmp_path):
    (decoder("plain", layers=1).save(tmp_path) / "config.json").write_bytes(text.encode())
    generator = ferrule.Generator(tmp_path)
    assert (generator.stop_tokens, generator.context_length) == (stop_tokens, context_length)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "it is empty"),
        (b'{\n  // the end\n  "eos_token_id": 2\n}', "line 2, '// the end'"),
        (b"[]", "not a JSON object"),
        ("{}".encode("utf-16"), "UTF-16"),
        (b'{"eos_token_id": "</s>"}', "'eos_token_id' must give tokens as whole numbers"),
        (b'{"eos_token_id": [2, NaN]}', "'eos_token_id' must give tokens as whole numbers"),
        (b'{"max_position_embeddings": "8k"}', "'max_position_embeddings' is not a whole number"),
    ],
)
def test_a_broken_configuration_is_named(content, words, tmp_path):
    (decoder("plain", layers=1).save(tmp_path) / "config.json").write_bytes(content)
    with pytest.raises(ferrule.InvalidModelError, match=f"config.json.*{words}"):
        ferrule.Generator(tmp_path)


def test_the_generation_config_has_the_stop_tokens(tmp_path):
    model = decoder("plain")
    tokens = model.greedy(PROMPT, 4)
    model.files["generation_config.json"] = {"eos_token_id": [96, tokens[-1]]}
    generator = ferrule.Generator(model.save(tmp_path))
    assert list(generator.generate(PROMPT)) == tokens[: tokens.index(tokens[-1])]


@pytest.mark.parametrize("name", ["../model.onnx", "inner/../../model.onnx", "{}/model.onnx"])
def test_a_file_name_cannot_leave_the_folder(name, tmp_path):
    model = decoder("genai", layers=1)
    model.save(tmp_path)
    model.files["genai_config.json"]["model"]["decoder"]["filename"] = name.format(tmp_path)
    with pytest.raises(ferrule.InvalidModelError, match="outside the model's folder"):
        ferrule.Generator(model.save(tmp_path / "folder"))


def test_genai_names_its_file_and_its_inputs(tmp_path):
    names = {"input_ids": "ids", "attention_mask": "mask"}
    model = edited(tmp_path, "genai", lambda graph: rename(graph, lambda name: names.get(name, name)))
    (tmp_path / "model.onnx").rename(tmp_path / "phi.onnx")
    (tmp_path / "model.onnx").write_text("not this one")
    config = {"model": {"decoder": {"filename": "phi.onnx", "inputs": names}}}
    (tmp_path / "genai_config.json").write_text(json.dumps(config))
    check(tmp_path, model)


# ---- Graphs ----


def narrow_integers(graph):
    for each in graph.input[:3]:
        each.type.tensor_type.elem_type = onnx.TensorProto.INT32
        for reader in graph.node:
            reader.input[:] = [f"wide_{name}" if name == each.name else name for name in reader.input]
        graph.node.insert(0, node("Cast", each.name, f"wide_{each.name}", to=onnx.TensorProto.INT64))


def use_cache_position(graph):
    graph.input[2].name = "cache_position"
    del graph.input[2].type.tensor_type.shape.dim[0]
    graph.initializer.append(numpy_helper.from_array(np.array([0]), "first_axis"))
    graph.node.insert(0, node("Unsqueeze", "cache_position first_axis", "position_ids"))


def fix_one_token(graph):
    for dim in dims_of(graph, "input_ids")[0]:
        dim.dim_value = 1


def leave_sizes_open(graph):
    for dims in dims_of(graph, "p")[-4:]:
        dims[1].dim_param, dims[3].dim_param = "heads", "size"
    dims_of(graph, "logits")[0][2].dim_param = "vocabulary"


def number_the_outputs(graph):
    rename(graph, lambda name: str(hash(name)) if name.startswith(("logits", "present")) else name)


def reverse_the_outputs(graph):
    graph.output.reverse()
    rename(graph, lambda name: name.replace("past_key_values.", "past_").replace(".", "_"))


@pytest.mark.parametrize(
    "edit",
    [narrow_integers, use_cache_position, fix_one_token, leave_sizes_open, number_the_outputs, reverse_the_outputs],
)
def test_inputs_and_outputs_are_found(edit, tmp_path):
    generator = check(tmp_path, model := edited(tmp_path, "plain", edit))
    sequences = [generator.start() for _ in range(2)]
    sequences[0].append(PROMPT)
    generator.append(sequences, [1, 2])
    for sequence in sequences:
        assert_close(sequence.logits(), model.logits(sequence.tokens)[-1], 2e-5)


def test_sizes_that_are_not_declared_come_from_the_graph_or_are_asked_for(tmp_path):
    model = edited(tmp_path / "genai", "genai", leave_sizes_open)
    (tmp_path / "genai/genai_config.json").write_text('{"model": {"vocab_size": 97}}')
    check(tmp_path / "genai", model)
    edited(tmp_path / "plain", "plain", leave_sizes_open)
    (tmp_path / "plain/config.json").unlink()
    with pytest.raises(ferrule.InvalidModelError, match=r"axis 1 of the input 'past_key_values.0.key'.*config.json"):
        ferrule.Generator(tmp_path / "plain")


def test_positions_that_the_model_ignores_do_not_allow_padding(tmp_path):
    def add_positions(graph):
        graph.input.add().CopyFrom(graph.input[0])
        graph.input[-1].name = "position_ids"

    assert not check(tmp_path, edited(tmp_path, "plain_no_positions", add_positions)).describe()["ragged_batches"]


def test_a_cache_of_fixed_size_is_written_in_place(tmp_path):
    def fix_room(graph):
        for dims in dims_of(graph, "p"):
            dims[2].dim_value = 32

    assert check(tmp_path / "genai", edited(tmp_path / "genai", "genai", fix_room)).context_length == 32
    edited(tmp_path / "plain", "plain_no_positions", fix_room)
    with pytest.raises(ferrule.UnsupportedError, match="fixed length of 32"):
        ferrule.Generator(tmp_path / "plain")


def test_a_model_that_is_no_decoder_is_refused(tmp_path):
    with pytest.raises(ferrule.UnsupportedError, match=r"no decoder.*no input 'input_ids'"):
        ferrule.Generator(ROOT / "examples/digits/digits.onnx")
    with pytest.raises(ferrule.UnsupportedError, match="no decoder"):
        ferrule.Generator(encoder_decoder(True).save(tmp_path / "pair") / "encoder_model.onnx")
    edited(tmp_path, "plain", lambda graph: rename(graph, lambda name: name.replace("position_ids", "places")))
    with pytest.raises(ferrule.UnsupportedError, match="nothing is known to feed its input 'places'"):
        ferrule.Generator(tmp_path)


HEADS = {
    "bias and soft cap": (True, ["MatMul x w a", "Add bias a b", "Div b cap c", "Tanh c d", "Mul d cap logits"]),
    "tied": (True, ["Transpose table t", "MatMul x t logits"]),
    "quantised": (
        True,
        [
            "DynamicQuantizeLinear x q,scale,zero",
            "MatMulInteger q w8 zero i",
            "Cast i f",
            "Mul scale bias s",
            "Mul f s logits",
        ],
    ),
    "mixed after the product": (False, ["MatMul x w a", "CumSum a one logits"]),
    "read twice": (False, ["MatMul x w a", "CumSum a one b", "Add a b logits"]),
    "a bias for each position": (False, ["MatMul x w a", "Add a rows logits"]),
    "rows on the right": (False, ["MatMul x w a", "MatMul mixer a logits"]),
}


@pytest.mark.parametrize("head", HEADS)
def test_the_head_is_cut_only_where_the_last_row_stays_the_same(head, tmp_path):
    is_cut, lines = HEADS[head]
    nodes = [node("Gather", "table input_ids", "x"), node("Concat", "past.0 x", "present.0", axis=1)]
    for op, *operands, results in map(str.split, lines):
        nodes.append(node(op, operands, results.split(","), **({"to": 1} if op == "Cast" else {})))
    weights = {"table": random(97, 8), "w": random(8, 97), "bias": random(97), "cap": np.float32(3), "one": 1}
    weights |= {"w8": np.uint8(np.abs(20 * random(8, 97))), "rows": random(5, 97), "mixer": random(5, 5)}
    cache = (np.float32, ["batch", "length", 8])
    inputs = {"input_ids": (np.int64, ["batch", "count"]), "past.0": cache}
    model = make_model(nodes, inputs, {"logits": (np.float32, ["batch", "count", 97]), "present.0": cache}, weights)
    onnx.save(model, tmp_path / "model.onnx")
    generator = ferrule.Generator(tmp_path)
    assert generator.describe()["last_row_only"] == is_cut
    sequence = generator.start()
    sequence.append(PROMPT)
    expected = run_onnxruntime(model, {"input_ids": np.array([PROMPT]), "past.0": np.zeros((1, 0, 8), np.float32)})
    assert_close(sequence.logits(), expected[0][0, -1])
