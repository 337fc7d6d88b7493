"""How a compiled model reads its weights, and notices that they have changed."""

import gc
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch_support import Residual, check, compiled, only_piece

import ferrule
import ferrule.torch
from ferrule.torch._weights import Watch

pytestmark = pytest.mark.filterwarnings("error:.*go back from Ferrule")


VERSIONED_CHANGES = {
    "one element": lambda model: model.conv.weight[3, 1, 2, 0].add_(5),
    "new data": lambda model: setattr(model.head.weight, "data", torch.randn(5, 8)),
    "new strides": lambda model: setattr(model.conv.weight, "data", model.conv.weight.data.transpose(0, 1)),
    "new parameter": lambda model: setattr(model.head, "bias", nn.Parameter(torch.randn(5))),
    "state dict": lambda model: model.load_state_dict(Residual().state_dict()),
}
SILENT_CHANGES = {
    "through data": lambda model: model.conv.weight.data[1, 5, 1, 1].add_(3),
    "through NumPy": lambda model: model.conv.weight.detach().numpy()[6, 2].fill(1),
    "through the storage": lambda model: model.conv.weight.untyped_storage().__setitem__(4 * 100 + 3, 0x40),
    "a buffer": lambda model: model.norm.running_var.data[5].mul_(4),
    "rows exchanged": lambda model: model.conv.weight.data[1:3].copy_(model.conv.weight.data[[2, 1]]),
    "statistics": lambda model: (model.norm.train()(torch.randn(2, 8, 3, 3) + 4), model.eval()),
}


@pytest.mark.parametrize("freezing", [False, True])
def test_changed_weights_are_noticed(freezing, graphs):
    model, x = Residual(), torch.randn(1, 8, 6, 6)
    fast = compiled(model, **({"freezing": True} if freezing else {}))
    for count, (name, change) in enumerate((VERSIONED_CHANGES | ({} if freezing else SILENT_CHANGES)).items(), 2):
        before = fast(x)[0]
        change(model)
        check(fast, model, x)
        assert not torch.equal(before, fast(x)[0]), name
        assert only_piece(graphs)["loads"] == count, name


@pytest.mark.parametrize(("option", "config"), [({"freezing": True}, False), ({}, True), ({"freezing": False}, True)])
def test_frozen_weights_are_not_read_again_until_their_version_changes(option, config):
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    with torch._inductor.config.patch(freezing=config):
        fast = compiled(model, **option)
        before = fast(x)
    model.weight.data[1] = 7
    assert torch.equal(fast(x), before) == option.get("freezing", config)
    torch.autograd.graph.increment_version(model.weight)
    check(fast, model, x)


@pytest.mark.parametrize("freezing", [False, True])
def test_a_weight_of_a_new_shape_is_not_read_as_the_old_one(freezing):
    model, x = nn.Linear(64, 512, bias=False), torch.randn(2, 64)
    fast = compiled(model, freezing=freezing)
    fast(x)
    model.weight.data = torch.randn(3, 64)
    with pytest.warns(UserWarning, match="another shape"):
        check(fast, model, x)


def test_a_weight_that_becomes_a_negated_view_of_itself():
    model, x = nn.Linear(4, 4), torch.randn(3, 4)
    pairs = torch.randn(4, 4, dtype=torch.complex64)
    model.weight.data = pairs.imag
    fast = compiled(model)
    check(fast, model, x)
    model.weight.data = pairs.conj().imag
    check(fast, model, x)


def test_a_write_by_another_process_is_noticed(tmp_path):
    model, x, path = nn.Linear(64, 64), torch.randn(2, 64), tmp_path / "shared"
    model.weight.data = torch.from_file(str(path), shared=True, size=64 * 64).view(64, 64).normal_()
    fast = compiled(model)
    before = fast(x)
    script = f"f = open({str(path)!r}, 'r+b'); f.seek(5000); f.write(b'AAAA'); f.close()"
    subprocess.run([sys.executable, "-c", script], check=True)
    check(fast, model, x)
    assert not torch.equal(before, fast(x))


CAPTURED = {"plain": torch.ones(8, 8), "parameter": nn.Parameter(torch.ones(8, 8)), "array": np.ones(8, np.float32)}


def test_tensors_that_a_function_captures_are_watched():
    holder = nn.Module()
    holder.unregistered, holder.gaps = torch.ones(8), nn.Parameter(torch.ones(8, 16)[:, 1::2])

    def model(x):
        x = x @ CAPTURED["plain"] @ CAPTURED["parameter"] @ holder.gaps
        return x * torch.from_numpy(CAPTURED["array"]) + holder.unregistered

    fast, x = compiled(model), torch.randint(1, 4, (2, 8)).float()
    for written in *CAPTURED.values(), holder.unregistered, holder.gaps:
        before = fast(x)
        (written if isinstance(written, np.ndarray) else written.data.numpy()).flat[-1] += 1
        check(fast, model, x)
        assert not torch.equal(before, fast(x))


@pytest.mark.parametrize("threads", [1, 3])
def test_any_bit_of_a_large_weight_changes_its_mark_alone(threads):
    sizes = [0, 5, (13 << 20) + 3, 1 << 18, 0, (1 << 18) + 1]
    weights = [torch.zeros(size, dtype=torch.uint8) for size in sizes]
    watch = Watch(weights, False, threads)
    clean, seen = watch.marks(weights), set()
    assert clean == Watch(weights, False, 1).marks(weights)
    for index, size in enumerate(sizes):
        for place in {place % size for place in (0, -1, 1 << 18, 1 << 19, 7654321) if size}:
            weights[index][place] = 1
            marks = watch.marks(weights)
            weights[index][place] = 0
            assert [i for i, mark in enumerate(marks) if mark != clean[i]] == [index] and marks[index] not in seen
            seen.add(marks[index])


@pytest.mark.parametrize(("rows", "freezing", "fed"), [(3, False, 1), (1, False, 2), (1, True, 1)])
def test_tables_and_products_of_one_row_read_their_weights_in_place(rows, freezing, fed, graphs):
    model, ids = nn.Sequential(nn.Embedding(500, 128), nn.Linear(128, 200)), torch.full((1, rows), 77)
    fast = compiled(model, freezing=freezing)
    fast(ids)
    for layer in model[:fed]:
        layer.weight.data[77] = 1
    check(fast, model, ids)
    piece = only_piece(graphs)
    (segment,) = piece["sessions"][0]["segments"]
    assert (piece["loads"], segment["backend"], len(segment["inputs"])) == (1, "cpu", 1 + fed)


@pytest.mark.parametrize("names_cache", [False, True])
def test_weights_reach_a_disk_only_with_cache_dir(names_cache, tmp_path, monkeypatch):
    monkeypatch.delenv("FERRULE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "default"))
    sessions, open_graph = [], ferrule.host.Graph.open

    def open_files():
        return Counter(os.readlink(entry) for entry in list(Path("/proc/self/fd").iterdir()) if entry.is_symlink())

    def spy(graph, **options):
        gc.collect()  # so that no earlier test's file is closed meanwhile
        before = open_files()
        sessions.append((open_graph(graph, **options), open_files() - before))
        return sessions[-1][0]

    monkeypatch.setattr(ferrule.host.Graph, "open", spy)
    model = nn.Linear(256, 257)  # a smaller file would be read into memory and closed
    check(compiled(model, **({"cache_dir": tmp_path / "named"} if names_cache else {})), model, torch.randn(2, 256))
    session, (held,) = sessions[-1]
    session.wait()
    assert held.endswith("(deleted)") and held.startswith("/memfd:") != names_cache
    assert [each.name for each in tmp_path.iterdir()] == (["named"] if names_cache else [])


def test_weights_made_in_inference_mode_are_watched_too():
    class Cached(nn.Linear):
        def forward(self, x):
            return super().forward(x) + self.small.sum() + self.large.sum()

    with torch.inference_mode():
        model, x = Cached(4, 4), torch.randn(2, 4)
        model.register_buffer("small", torch.zeros(1000))
        model.register_buffer("large", torch.zeros(100_000))
        fast = compiled(model)
        for written in model.weight, model.small[123], model.large[12345]:
            fast(x)
            written += 1
            check(fast, model, x)


def test_weights_that_change_at_every_call_are_fed_until_they_settle(graphs):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(2, 4)
    fast = compiled(model)

    def fed():
        return len(only_piece(graphs)["sessions"][0]["segments"][0]["inputs"])

    for _ in range(10):
        model[1].weight += 1
        check(fast, model, x)
    assert (only_piece(graphs)["loads"], fed()) == (3, 2)
    for _ in range(20):
        check(fast, model, x)
    assert (only_piece(graphs)["loads"], fed()) == (4, 1)


def test_modules_that_share_a_graph_have_a_session_each_while_they_live(graphs):
    models, x = [Residual() for _ in range(3)], torch.randn(1, 8, 6, 6)
    for index in 0, 1, 2, 0, 1, 2:
        check(compiled(models[index]), models[index], x)
    assert only_piece(graphs)["loads"] == len(only_piece(graphs)["sessions"]) == 3
    del models[1:]
    gc.collect()
    assert len(only_piece(graphs)["sessions"]) == 1
