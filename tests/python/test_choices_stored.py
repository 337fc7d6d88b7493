"""Choices of precision in bundles and pickles."""

import json
import pickle
import struct

import numpy as np
import onnx
import pytest
from cache_models import flip_byte
from choices_support import CHOICES, exact, feed, forced, lowered, two_layers
from decoders import decoder
from generator_support import Text
from support import CPU_ISAS, ROOT, assert_close, open_session, random, relative_error, run_onnxruntime

import ferrule

HEADER = struct.Struct("<24xqq")


@pytest.fixture
def bundle(tmp_path):
    session = open_session(two_layers())
    session.build(feed())
    session.set_choices(CHOICES)
    session.save(tmp_path / "model.ferrule")
    return tmp_path / "model.ferrule"


def manifest_of(path):
    data = path.read_bytes()
    offset, size = HEADER.unpack_from(data)
    return json.loads(data[offset : offset + size])


def chosen():
    session = open_session(two_layers())
    session.set_choices(CHOICES)
    return session.choices()


@pytest.mark.parametrize("isa", CPU_ISAS)
def test_a_bundle_keeps_them_on_every_processor(bundle, isa):
    session = open_session(bundle, cpu_isa=isa)
    assert session.choices() == chosen()
    assert lowered(session, feed(7)) == {"first": "f16"}
    assert_close(session.run(None, feed())[0], exact(feed()), 1e-3)


@pytest.mark.parametrize("isa", CPU_ISAS)
def test_the_first_bundle_with_choices_opens_whole(isa):
    """Its layers and values have every kind of name that loading makes: unnamed, repeated, in a function, in a body."""
    path = ROOT / "tests" / "data" / "version1_choices.ferrule"
    session = open_session(path, cpu_isa=isa)
    choices = session.choices()
    precisions = {"Conv#1": "int8", "same": "int8", "call/MatMul#6": "int8", "call/last": "w8", "same#10": "f16"}
    assert choices["layers"] == {name: forced(each) for name, each in precisions.items()} | {"same#11": None}
    values = {each["value"]: (each["node"], len(each["rms"])) for each in choices["calibration"]}
    images = {"x": (None, 8), "r": ("Relu#2", 16), "c2": ("same", 16)}
    assert values == images | {"p": ("Reshape#4", 64), "t": ("call/Tanh#7", 32), "q": ("call/last", 32)}
    assert choices["outcome"] == CHOICES["outcome"]

    feeds = {"x": random(2, 8, 4, 4), "flag": np.array(True)}
    assert lowered(session, feeds).keys() == precisions.keys()
    source = manifest_of(path)["sources"][0]
    model = onnx.load_from_string(path.read_bytes()[source["offset"] :][: source["size"]])
    assert_close(session.run(None, feeds), run_onnxruntime(model, feeds), 5e-2)


def test_its_engines_are_those_of_the_choices(bundle):
    session = open_session(bundle, cache_dir="")
    session.run(None, feed())
    assert (session.stats()["compiles"], session.stats()["disk_hits"]) == (0, 1)


def test_the_layout_is_the_documented_one(bundle):
    manifest, (given,) = manifest_of(bundle), CHOICES["calibration"]
    assert manifest["choices"]["calibration"] == [{"value": "x", "node": None, "axis": -1, "channels": 128}]
    stored = np.frombuffer(bundle.read_bytes(), "<f4", 4 * 128, manifest["statistics"]["offset"])
    np.testing.assert_array_equal(
        stored, np.float32([given[name] for name in ["lowest", "highest", "mean", "rms"]]).flat
    )


@pytest.mark.parametrize("by_variable", [False, True])
def test_a_named_precision_takes_their_place(bundle, by_variable, monkeypatch):
    def opened(precision):
        if by_variable:
            monkeypatch.setenv("FERRULE_PRECISION", precision)
        return open_session(bundle, **({} if by_variable else {"precision": precision}))

    plain = open_session(two_layers())
    np.testing.assert_array_equal(opened("f32").run(None, feed()), plain.run(None, feed()))
    assert opened("f16").choices() == plain.choices()
    assert opened("int8").choices() == plain.choices() | {"calibration": chosen()["calibration"]}


def test_a_stored_precision_does_not(tmp_path):
    session = open_session(two_layers(), precision="int8")
    session.set_choices(CHOICES)
    session.save(tmp_path / "model.ferrule")
    assert open_session(tmp_path / "model.ferrule").choices() == chosen()


def test_choices_for_layers_that_the_option_outputs_leaves_out_are_kept(tmp_path):
    model = two_layers()
    model.graph.output.add(name="h")
    session = open_session(model)
    session.set_choices(CHOICES)
    session.save(tmp_path / "model.ferrule")
    part = open_session(tmp_path / "model.ferrule", outputs=["h"])
    assert part.choices()["layers"] == {"first": forced("f16")}
    part.save(tmp_path / "again.ferrule")
    assert open_session(tmp_path / "again.ferrule", outputs=["y"]).choices() == chosen()


def test_a_damaged_calibration_is_an_error(bundle):
    flip_byte(bundle, manifest_of(bundle)["statistics"]["offset"] + 9)
    with pytest.raises(ferrule.InvalidModelError, match="calibration does not match its checksum"):
        open_session(bundle)
    assert_close(open_session(bundle, precision="f32").run(None, feed())[0], exact(feed()))


def test_saving_again_keeps_no_weights_of_the_old_choices(bundle, tmp_path):
    session = open_session(bundle)
    session.set_choices({})
    session.save(tmp_path / "again.ferrule")
    plain = open_session(two_layers())
    plain.build(feed())
    plain.save(tmp_path / "plain.ferrule")
    assert (tmp_path / "again.ferrule").stat().st_size == (tmp_path / "plain.ferrule").stat().st_size


@pytest.mark.parametrize("source", ["file", "memory"])
@pytest.mark.parametrize("options", [{}, {"precision": "bf16"}])
def test_a_pickle_keeps_them(source, options, tmp_path):
    onnx.save(two_layers(), tmp_path / "model.onnx")
    session = open_session(tmp_path / "model.onnx" if source == "file" else two_layers(), **options)
    session.set_choices(CHOICES)
    assert pickle.loads(pickle.dumps(session)).choices() == chosen()


def test_a_pickle_does_not_bring_back_those_of_its_bundle(bundle):
    session = open_session(bundle)
    session.set_choices({})
    assert lowered(pickle.loads(pickle.dumps(session)), feed()) == {}


def logits(generator):
    sequence = generator.start()
    sequence.append([5, 6, 7])
    sequence.next()
    return sequence.logits()


def test_a_generator_pickles_with_those_of_its_decoder(tmp_path):
    generator = ferrule.Generator(decoder("plain").save(tmp_path))
    plain = logits(generator)
    generator.decoder.set_choices({"layers": dict.fromkeys(generator.decoder.choices()["layers"], forced("int8"))})
    np.testing.assert_array_equal(logits(pickle.loads(pickle.dumps(generator))), logits(generator))
    assert relative_error(logits(generator), plain) > 1e-4


def test_a_calibration_of_the_head_is_the_same_with_and_without_a_generator(tmp_path):
    """A generator puts a Slice before the head, which the model's file lacks."""
    model = decoder("plain")
    generator = ferrule.Generator(model.save(tmp_path), precision="int8")
    assert generator.describe()["last_row_only"]
    head = next(each for each in model.model.graph.node if "logits" in each.output)
    generator.decoder.build([model.feed([seed, 6, 7], None) for seed in range(8)])
    assert head.input[0] in [each["value"] for each in generator.decoder.choices()["calibration"]]
    (tmp_path / "out").mkdir()
    generator.decoder.save(tmp_path / "out" / "model.ferrule")
    for twin in pickle.loads(pickle.dumps(generator.decoder)), open_session(tmp_path / "out" / "model.ferrule"):
        assert twin.choices() == generator.decoder.choices()


@pytest.mark.parametrize("saved_from", ["session", "generator"])
def test_a_generator_uses_those_of_its_bundle(saved_from, tmp_path):
    model = decoder("plain")
    plain = ferrule.Generator(model.save(tmp_path))
    expected = logits(plain)
    session = open_session(model.model) if saved_from == "session" else plain.decoder
    layers = dict.fromkeys(session.choices()["layers"], forced("f16"))
    session.set_choices({"layers": layers})
    session.save(tmp_path / "model.ferrule")
    generator = ferrule.Generator(tmp_path / "model.ferrule")
    assert generator.decoder.choices()["layers"] == layers
    assert 1e-6 < relative_error(logits(generator), expected) < 2e-3


@pytest.mark.parametrize(("choice", "dtype"), [(None, "float16"), ("f32", "float32")])
def test_a_generator_rounds_its_cache_only_if_no_layer_needs_float32(choice, dtype, tmp_path):
    model = decoder("plain")
    model.save(tmp_path)
    session = open_session(model.model, precision="int8")
    session.set_choices({"layers": dict.fromkeys(session.choices()["layers"], choice)})
    session.save(tmp_path / "model.ferrule")
    generator = ferrule.Generator(tmp_path / "model.ferrule")
    assert generator.describe()["cache_dtype"] == dtype
    Text(model, generator, [5, 6, 7]).check(2e-5 if choice else 5e-2)
