"""Skipping padding beside a session's other features, in runs whose proof holds and in those that start again."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from padded_models import HOLES, LIVE, MASK, WIDTH, B, Net, Run, S
from plugin_host import open_hosted
from support import assert_close, open_session, run_onnxruntime

import ferrule


def weakly_masked(net):
    """Its fill is -10000, which the keys of `loud` outweigh."""
    return net.layer("x", lambda n, x: n.attention(x, lambda scores: n.Add(scores, n.bias(-10000.0))))


def loud(feed):
    return feed | {"x": np.where(feed["mask"][..., None], feed["x"], feed["x"] * 1e6)}


def live_tokens(session, feed):
    """For each time that the run went through the layer."""
    return [step["live_tokens"] for step in session.trace(feed) if step["kind"] == "attention"]


def test_an_output_over_its_input_does_not_spoil_the_second_pass():
    net = Net()
    run = Run(net, net.Mul(weakly_masked(net), net.floats(B, S, 1)))
    for feed, passes in (net.feed, [LIVE]), (loud(net.feed), [LIVE, B * S]):
        shared, binding = ferrule.OrtValue(feed["x"].copy()), run.session.io_binding()
        binding.bind_ortvalue_input("x", shared)
        binding.bind_cpu_input("mask", MASK)
        binding.bind_ortvalue_output(run.model.graph.output[0].name, shared)
        run.session.run_with_iobinding(binding)
        assert_close(shared.numpy(), run.expected(feed)[0], 1e-4)
        assert live_tokens(run.session, feed) == passes


def test_an_error_that_comes_only_of_skipping_is_not_reported():
    net = Net()
    is_nan = net.Cast(net.IsNaN(net.mean(weakly_masked(net))), to=7)
    index = net.Mul(net.Sub(1, net.Slice(is_nan, [0], [1], [0])), 99)
    run = Run(net, net.Gather(net.normal(2), index), oracle="reference")
    with pytest.raises(ferrule.InvalidArgumentError, match="99"):
        run.live()
    run.live(x=np.where(MASK[..., None], net.feed["x"], np.nan))


@pytest.mark.parametrize("way", ["batch_split", "frozen", "profile", "bundle", "plug-in"])
def test_each_way_to_run(way, tmp_path):
    net = Net(fixed_shapes=way != "batch_split")
    q, k, v = (net.linear("x") for _ in "qkv")
    bias = net.Where(net.flags(-1, 1, S), 0.0, -10000.0)
    y = net.MatMul(net.Softmax(net.Add(net.MatMul(q, net.Transpose(k, perm=[0, 2, 1])), bias)), v)
    model = net.model(net.ReduceSum(net.Mul(net.linear(net.norm(y)), net.floats(-1, S, 1)), [1]))
    if way == "batch_split":
        session = open_session(model, batch_split=B, threads=2)
    else:
        session = open_hosted(model) if way == "plug-in" else open_session(model, compile_mode="frozen")
    if way in ("profile", "bundle"):
        session.build([net.feed | {"mask": np.ones_like(MASK)}])
    if way == "bundle":
        session.save(tmp_path / "model.ferrule")
        session = open_session(tmp_path / "model.ferrule", compile_mode="frozen")
    for feed in net.feed, loud(net.feed), net.feed | {"mask": HOLES}:
        assert_close(session.run(None, feed), run_onnxruntime(model, feed), 1e-4)
    if way in ("frozen", "profile", "bundle"):
        assert live_tokens(session, net.feed) == [LIVE]


def test_the_disk_tier_keeps_the_norms_of_weights(tmp_path):
    net = Net()
    x = net.linear(net.linear(weakly_masked(net), 512), WIDTH, 512)
    onnx.save(net.model(net.mean(x)), path := tmp_path / "model.onnx")
    cold = open_session(path, cache_dir=tmp_path / "cache", compile_mode="frozen")
    expected = cold.run(None, net.feed)
    cold.build([net.feed])
    cold.wait()

    warm = open_session(path, cache_dir=tmp_path / "cache")
    warm.run(None, net.feed | {"mask": np.ones_like(MASK)})
    path.write_bytes(b"")
    assert live_tokens(warm, net.feed) == [LIVE]
    assert_close(warm.run(None, net.feed), expected)


def test_no_run_sees_what_another_left_in_its_dead_rows():
    net = Net()
    run = Run(net, net.mean(net.encoder()), threads=2)
    poison = {"x": np.full((B, S, WIDTH), np.nan, np.float32), "mask": np.ones_like(MASK)}
    feeds = [net.feed, poison, net.feed | {"mask": HOLES}, poison]
    expected = [run.expected(feed) for feed in feeds]
    with ThreadPoolExecutor(4) as pool:
        for got, wanted in zip(
            pool.map(lambda feed: run.session.run(None, feed), feeds * 25), expected * 25, strict=True
        ):
            assert_close(got, wanted)
    assert run.live() == [LIVE]


def test_providers_are_listed_without_a_report(monkeypatch):
    net = Net()
    session = Run(net, net.mean(net.encoder())).session
    assert session.stats()["backends"] == session.report()["backends"]
    monkeypatch.delattr(ferrule.InferenceSession, "report")
    assert session.get_providers() == ["CPUExecutionProvider"]
