"""Model files as people really have them: odd, old, new, linked, damaged, or not models at all."""

import gzip
import io
import logging
import os
import pickle
import struct
import zipfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from support import (
    assert_close,
    make_graph,
    make_model,
    node,
    open_session,
    random,
    require_backend,
    run_ferrule,
    run_onnxruntime,
)

import ferrule

X, W = random(3, 300), random(300, 300)  # W is large enough to stay in its file until it is needed
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 360000\n"

on_own_backends = pytest.mark.parametrize("backend", ["cpu", "reference"])


def product_model(weights=W):
    return make_model([node("MatMul", "x w", "y")], {"x": (np.float32, ["N", 300])}, "y", {"w": weights})


def external_model(location, **entries):
    model = product_model()
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return model


def save(model, path):
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_bytes(model.SerializeToString())
    return path


def assert_multiplies(session, weights=W):
    assert_close(session.run(None, {"x": X}), [X.astype(np.float64) @ weights])


# ---- Versions ----


@pytest.mark.parametrize("newer", ["IR version", "opset"])
def test_a_newer_version_runs_with_a_warning(newer, caplog):
    model = product_model()
    model.ir_version = onnx.IR_VERSION + (newer == "IR version")
    model.opset_import[0].version = onnx.defs.onnx_opset_version() + (newer == "opset")
    with caplog.at_level(logging.WARNING, "ferrule"):
        assert_multiplies(open_session(model))
    assert [newer in message and "newest known" in message for message in caplog.messages] == [True]


@on_own_backends
def test_opset_6_add_broadcasts_along_its_axis(backend):
    a, b = random(3, 3, 3), random(3)
    model = make_model([node("Add", "a b", "y", broadcast=1, axis=1)], {"a": a, "b": b}, "y", opset=6)
    assert_close(run_ferrule(model, {"a": a, "b": b}, backends=[backend]), [a + b[:, None]])


@on_own_backends
@pytest.mark.parametrize(("opset", "axes"), [(11, (1, 2)), (13, 1)])
def test_softmax_has_its_opsets_meaning(backend, opset, axes):
    x = random(2, 3, 4)
    model = make_model([node("Softmax", "x", "y", axis=1)], {"x": x}, "y", opset=opset)
    assert_close(run_ferrule(model, {"x": x}, backends=[backend]), [np.exp(x) / np.exp(x).sum(axes, keepdims=True)])


@on_own_backends
@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("opset", [7, 9])
def test_upsample_has_its_opsets_meaning(backend, mode, opset):
    x, scales = random(1, 2, 3, 4), [1.0, 1.0, 2.0, 1.5]
    upsample = (
        node("Upsample", "x", "y", mode=mode, scales=scales) if opset == 7 else node("Upsample", "x s", "y", mode=mode)
    )
    model = make_model([upsample], {"x": x}, "y", {"s": np.float32(scales)}, opset=opset)
    assert_close(run_ferrule(model, {"x": x}, backends=[backend]), run_onnxruntime(model, {"x": x}))


# ---- External data ----


def test_links_into_a_sibling_folder_from_another_working_directory(tmp_path, monkeypatch):
    root = tmp_path / "mödels 模型"
    save(external_model("model data.bin"), root / "blobs" / "aaa")
    (root / "blobs" / "bbb").write_bytes(W.tobytes())
    (root / "snapshot").mkdir()
    (root / "snapshot" / "model.onnx").symlink_to("../blobs/aaa")
    (root / "snapshot" / "model data.bin").symlink_to("../blobs/bbb")
    monkeypatch.chdir(root / "blobs")
    session = open_session("../snapshot/model.onnx")
    monkeypatch.chdir("/")
    assert_multiplies(session)
    assert_multiplies(open_session(root / "snapshot" / "model.onnx"))


def test_data_is_found_beside_the_target_of_a_link_to_the_model(tmp_path):
    (tmp_path / "link.onnx").symlink_to(save(external_model("w.bin"), tmp_path / "real" / "model.onnx"))
    (tmp_path / "real" / "w.bin").write_bytes(W.tobytes())
    assert_multiplies(open_session(tmp_path / "link.onnx"))


@pytest.mark.parametrize("location", ["w.bin", "parts/w.bin"])
def test_a_download_cache_may_keep_the_model_in_a_subfolder(tmp_path, location):
    folder = tmp_path / "snapshots" / "abc" / "onnx"
    (folder / "parts").mkdir(parents=True)
    save(external_model(location), tmp_path / "blobs" / "aaa")
    (tmp_path / "blobs" / "bbb").write_bytes(W.tobytes())
    for link, blob in [(folder / "model.onnx", "aaa"), (folder / location, "bbb")]:
        link.symlink_to(os.path.relpath(tmp_path / "blobs" / blob, link.parent))
    assert_multiplies(open_session(folder / "model.onnx"))


def test_links_that_end_within_the_folder_are_followed(tmp_path):
    folder = save(external_model("w.bin"), tmp_path / "model" / "model.onnx").parent
    (folder / "inner").mkdir()
    (folder / "inner" / "real.bin").write_bytes(W.tobytes())
    (tmp_path / "alias").symlink_to(folder)
    (folder / "w.bin").symlink_to(tmp_path / "alias" / "inner" / "real.bin")
    assert_multiplies(open_session(tmp_path / "alias" / "model.onnx"))


@pytest.mark.parametrize(
    ("location", "links"),
    [
        ("w.bin", {"w.bin": "../model-private/w.bin"}),
        ("w.bin", {"w.bin": "next", "next": "{}/model-private/w.bin"}),
        ("data/w.bin", {"data": "../model-private"}),
        ("here/../model-private/w.bin", {"here": "."}),
        ("w.bin", {"w.bin": "/dev/zero"}),
    ],
    ids=["file", "chain", "folder", "up from a link", "device"],
)
def test_a_link_that_leaves_the_folder_is_refused(tmp_path, location, links):
    (tmp_path / "model-private").mkdir()
    (tmp_path / "model-private" / "w.bin").write_bytes(W.tobytes())
    path = save(external_model(location), tmp_path / "model" / "model.onnx")
    for name, target in links.items():
        (path.parent / name).symlink_to(target.format(tmp_path))
    with pytest.raises(ferrule.InvalidModelError, match=r"w\.bin' leads to '.*', which is outside the model's folder"):
        open_session(path)


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_external_data_must_be_a_regular_file(tmp_path, make):
    make(tmp_path / "w.bin")
    with pytest.raises(ferrule.FileError, match=r"w\.bin': it is .*not a (regular )?file"):
        open_session(save(external_model("w.bin"), tmp_path / "model.onnx"))


@pytest.mark.parametrize("location", ["../w.bin", "./../w.bin", "inner/../../w.bin", "inner//..//../w.bin", "{}/w.bin"])
def test_a_location_outside_the_models_folder_is_refused(tmp_path, location):
    (tmp_path / "w.bin").write_bytes(W.tobytes())
    (tmp_path / "model" / "inner").mkdir(parents=True)
    path = save(external_model(location.format(tmp_path)), tmp_path / "model" / "model.onnx")
    with pytest.raises(ferrule.InvalidModelError, match=r"tensor 'w'.*w\.bin' is outside the model's folder"):
        open_session(path)


@pytest.mark.parametrize("backend", ["cpu", "reference", "openvino", "onnxruntime"])
def test_data_above_4_gib(tmp_path, backend):
    require_backend(backend)
    offset = 5 * 2**30 + 1
    with open(tmp_path / "w.bin", "wb") as sparse:
        sparse.seek(offset)
        sparse.write(W.tobytes())
    path = save(external_model("w.bin", offset=offset, length=W.nbytes), tmp_path / "model.onnx")
    assert_multiplies(open_session(path, backends=[backend], require_full=True))
    (tmp_path / "w.bin").unlink()


@pytest.mark.parametrize(
    ("content", "entries", "message"),
    [
        (None, {}, r"external data file beside it.*w\.bin': No such file"),
        (LFS_POINTER, {}, r"w\.bin' is a Git LFS pointer.*git lfs pull"),
        (b"<!DOCTYPE html>", {}, r"w\.bin' is an HTML page"),
        (W.tobytes()[:-1], {}, r"w\.bin', which is cut short after 359999 bytes"),
        (W.tobytes(), {"offset": 2**63 - 1}, "cut short"),
        (W.tobytes(), {"offset": -4}, "bad offset '-4'"),
        (W.tobytes(), {"length": 8}, r"does not match its shape \[300, 300\]"),
    ],
    ids=["missing", "lfs", "html", "cut", "huge offset", "negative offset", "wrong length"],
)
def test_bad_external_data_is_named(tmp_path, content, entries, message):
    if content:
        (tmp_path / "w.bin").write_bytes(content)
    with pytest.raises(ferrule.Error, match=message):
        open_session(save(external_model("w.bin", **entries), tmp_path / "model.onnx"))


def test_a_model_in_memory_cannot_reach_files(tmp_path, monkeypatch):
    (tmp_path / "w.bin").write_bytes(W.tobytes())
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ferrule.InvalidModelError, match="open the model by its path"):
        open_session(external_model("w.bin").SerializeToString())


def test_a_file_for_each_small_tensor_holds_no_descriptors(tmp_path):
    weights = {f"w{i}": np.full(300, i, np.float32) for i in range(200)}
    model = make_model([node("Sum", ["x", *weights], "y")], {"x": X}, "y", weights)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    before = len(os.listdir("/proc/self/fd"))
    session = open_session(tmp_path / "model.onnx")
    assert len(os.listdir("/proc/self/fd")) < before + 10
    assert_close(session.run(None, {"x": X}), [X + sum(range(200))])


# ---- Files that change while they are open ----


@on_own_backends
@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("change", ["overwrite", "overwrite and backdate", "truncate"])
def test_a_changed_file_gives_the_old_answers_or_an_error(tmp_path, backend, external, change):
    path = save(external_model("w.bin") if external else product_model(), tmp_path / "model.onnx")
    target = tmp_path / "w.bin" if external else path
    if external:
        target.write_bytes(W.tobytes())
    times = target.stat()
    warm = open_session(path, backends=[backend], cache_dir="")
    assert_multiplies(warm)
    cold = open_session(path, backends=[backend], cache_dir="")

    target.write_bytes(b"" if change == "truncate" else target.read_bytes().replace(W.tobytes(), (-W).tobytes()))
    if change == "overwrite and backdate":
        os.utime(target, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert_multiplies(warm)
    with pytest.raises(ferrule.Error, match=rf"{target.name}' has changed since the model was opened"):
        cold.run(None, {"x": X})


@on_own_backends
@pytest.mark.parametrize("change", ["delete", "replace", "rename", "chmod"])
def test_a_deleted_or_replaced_file_gives_the_old_answers(tmp_path, backend, change):
    path = save(product_model(), tmp_path / "model.onnx")
    session = open_session(path, backends=[backend])
    if change == "delete":
        path.unlink()
    elif change == "rename":
        path.rename(tmp_path / "moved.onnx")
    elif change == "chmod":
        path.chmod(0o400)
    else:
        save(product_model(-W), tmp_path / "new.onnx").replace(path)
    assert_multiplies(session)


# ---- Untidy graphs ----


@on_own_backends
def test_a_weight_listed_as_an_input_may_be_fed(backend):
    model = product_model()
    model.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, W.shape))
    session = open_session(model, backends=[backend])
    assert [port.name for port in session.get_inputs()] == ["x"]
    assert [len(segment["inputs"]) for segment in session.report()["segments"]] == [1]  # a weight, until it is fed
    assert_multiplies(session)
    assert_close(session.run(None, {"x": X, "w": 2 * W}), [X @ (2 * W)])
    assert_multiplies(session)


def test_a_fed_weight_reaches_bodies_and_folded_nodes():
    branch = make_graph([node("Mul", "w negated", "r")], {}, "r")
    nodes = [node("Neg", "w", "negated"), node("If", "c", "y", then_branch=branch, else_branch=branch)]
    w, c = np.float32([1, 2]), np.array(True)
    session = open_session(make_model(nodes, {"c": c, "w": w, "unread": w}, "y", {"w": w, "unread": w}))
    assert_close(session.run(None, {"c": c}), [-w * w])
    assert_close(session.run(None, {"c": c, "w": 3 * w, "unread": w}), [-9 * w * w])


@on_own_backends
@pytest.mark.parametrize("condition", [False, True])
def test_nodes_may_be_out_of_order_in_bodies_too(backend, condition):
    then_branch = make_graph([node("Add", "t late", "r"), node("Neg", "x", "t")], {}, "r")
    else_branch = make_graph([], {}, "late")
    nodes = [
        node("Relu", "chosen", "y"),
        node("If", "c", "chosen", then_branch=then_branch, else_branch=else_branch),
        node("Mul", "x two", "late"),
        node("Constant", "", "two", value_float=2.0),
    ]
    feed = {"x": X, "c": np.array(condition)}
    got = run_ferrule(make_model(nodes, feed, "y"), feed, backends=[backend])
    assert_close(got, [np.maximum(X if condition else 2 * X, 0)])


@on_own_backends
def test_empty_names_leave_inputs_and_outputs_out(backend):
    nodes = [
        node("Clip", ["x", "", "top"], "clipped"),
        node("Dropout", ["clipped", "", ""], ["kept", ""]),
        node("LayerNormalization", ["kept", "scale", ""], ["y", "", "inverse"]),
    ]
    model = make_model(nodes, {"x": X}, "y inverse", {"top": np.float32(0.5), "scale": W[0]})
    clipped = np.minimum(X, 0.5).astype(np.float64)
    inverse = 1 / np.sqrt(clipped.var(1, keepdims=True) + 1e-5)
    expected = [(clipped - clipped.mean(1, keepdims=True)) * inverse * W[0], inverse]
    assert_close(run_ferrule(model, {"x": X}, backends=[backend]), expected)


@on_own_backends
def test_an_output_may_be_an_input_a_weight_or_another_output(backend):
    nodes = [node("Neg", "x", "y"), node("Identity", "y", "same"), node("Neg", "x", "twin")]
    model = make_model(nodes, {"x": X}, "x w b y same twin", {"w": W, "b": W[0]})
    session = open_session(model, backends=[backend])
    for _ in range(2):
        outputs = session.run(None, {"x": X.copy()})
        for output, expected in zip(outputs, [X, W, W[0], -X, -X, -X], strict=True):
            assert_close(output, expected, 0)
            output[...] = 0  # must reach no other output, and no later run
    model.graph.output.append(model.graph.output[3])
    assert_close(run_ferrule(model, {"x": X}, backends=[backend]), [X, W, W[0], -X, -X, -X, -X], 0)


# ---- Shapes ----


@on_own_backends
@pytest.mark.parametrize("rows", ["N", -1, None])
def test_declared_sizes_are_only_hints(backend, rows):
    nodes = [node("Concat", "a b", "joined", axis=0), node("Shape", "joined", "shape"), node("Relu", "joined", "y")]
    declared = (np.float32, [rows, 4])
    model = make_model(nodes, {"a": declared, "b": declared}, {"y": declared, "shape": None})
    model.graph.value_info.append(helper.make_tensor_value_info("joined", TensorProto.FLOAT, [1, 7, 2]))
    a, b = random(3, 4), random(6, 4)
    got = run_ferrule(model, {"a": a, "b": b}, backends=[backend])
    assert_close(got, [np.maximum(np.vstack([a, b]), 0), np.array([9, 4])])


@on_own_backends
def test_nonzero_may_find_nothing(backend):
    nodes = [
        node("NonZero", "mask", "found"),
        node("Squeeze", "found zero", "rows"),
        node("Gather", "table rows", "picked"),
        node("MatMul", "picked w", "product"),
        node("ReduceSum", "product zero", "total"),
        node("Concat", "product total", "y", axis=0),
    ]
    table = random(8, 300)
    model = make_model(nodes, {"mask": (bool, [8])}, "product y", {"zero": [0], "table": table, "w": W})
    session = open_session(model, backends=[backend])
    for hits in (0, 5, 0):
        product = table[:hits].astype(np.float64) @ W
        got = session.run(None, {"mask": np.arange(8) < hits})
        assert_close(got, [product, np.vstack([product, product.sum(0)])])


# ---- Wrong files and wrong inputs ----


def checkpoint():
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as files:
        files.writestr("model/data.pkl", pickle.dumps({}))
    return archive.getvalue()


def safetensors(header_size):
    return struct.pack("<Q", header_size) + b'{"w":{"dtype":"F32"}}'.ljust(header_size) + bytes(16)


WRONG_FILES = {
    "lfs": (LFS_POINTER, "Git LFS pointer.*git lfs pull"),
    "html": (b"\n<!doctype html><html><body>Sign in</body></html>", "HTML page; download the file itself"),
    "empty": (b"", "is empty; download"),
    "cut in a weight": (product_model().SerializeToString()[:100_000], "cut short after 100000 bytes.*again"),
    "cut at the end": (product_model().SerializeToString()[:-6], "cut short"),
    "pytorch": (checkpoint(), "PyTorch checkpoint.*torch.onnx.export"),
    "pickle": (pickle.dumps({"weight": [1.0]}, protocol=2), "pickle.*PyTorch.*torch.onnx.export"),
    "safetensors": (safetensors(64), "safetensors file.*export"),
    "safetensors that starts as a pickle does": (safetensors(0x280), "safetensors file.*export"),
    "gguf": (b"GGUF\3\0\0\0" + bytes(32), "GGUF file.*ONNX export"),
    "gzip": (gzip.compress(b"model"), "gzip; unpack"),
    "json": (b'{"error": "not found"}', "JSON"),
    "prose": (b"What is this file?", "not ONNX"),
}


@pytest.mark.parametrize("kind", WRONG_FILES)
def test_a_wrong_file_is_named_for_what_it_is(tmp_path, kind):
    content, message = WRONG_FILES[kind]
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(ferrule.InvalidModelError, match=rf"model\.onnx.*{message}"):
        open_session(tmp_path / "model.onnx")
    with pytest.raises(ferrule.InvalidModelError, match=message):
        open_session(content)


def test_a_missing_file_a_folder_and_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in [("nothing.onnx", "No such file"), (".", "folder|directory"), ("pipe", "not a regular file")]:
        with pytest.raises(ferrule.FileError, match=message):
            open_session(tmp_path / name)


@pytest.mark.parametrize(
    ("feed", "words"),
    [
        ({}, ["'x'"]),
        ({"X": X}, ["'X'", "'x'"]),
        ({"x": X.astype(np.int32)}, ["'x'", "float", "int32"]),
        ({"x": X[:, :7]}, ["'x'", "300", "[3, 7]"]),
        ({"x": X[None]}, ["'x'", "300", "[1, 3, 300]"]),
    ],
    ids=["missing", "misnamed", "mistyped", "wrong size", "wrong rank"],
)
def test_a_wrong_input_is_named_and_leaves_the_session_usable(feed, words):
    session = open_session(product_model())
    with pytest.raises(ferrule.InvalidArgumentError) as error:
        session.run(None, feed)
    assert all(word in str(error.value) for word in words), error.value
    assert_multiplies(session)
