"""Has the C test of failed allocations go through random graphs, which reach most of `cpu`'s converters.

FERRULE_FAILING_GRAPHS=FIRST:END picks the seeds.
"""

import os
import subprocess

import conv_nets
import numpy as np
import onnx
import pytest
from decoders import FLOAT, Builder
from ml_support import ML
from padded_models import Net
from random_forests import MODES, by_ids, grow
from random_graphs import random_graph
from support import BUILD, make_model, node, open_session, random
from test_detection import NUMBERS, growing_loop, scored_boxes, suppression
from test_padding_scores import disentangled
from test_skipping_proof import attention
from test_skipping_proof import feed as padded_feed

SEEDS = range(*map(int, os.environ.get("FERRULE_FAILING_GRAPHS", "0:4").split(":")))


def fail_each_allocation(model, feed, tmp_path):
    for port in model.graph.input:  # the C test can make up only floats, and only of a declared shape
        array = feed[port.name]
        port.type.CopyFrom(onnx.helper.make_tensor_type_proto(port.type.tensor_type.elem_type, array.shape))
        if array.dtype.kind != "f":
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, port.name))
    onnx.save(model, tmp_path / "model.onnx")
    fail_each_allocation_of_file(tmp_path / "model.onnx")


def fail_each_allocation_of_file(path):
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=1", "FERRULE_CACHE_DIR": ""}
    result = subprocess.run([BUILD / "test_failures", path], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("seed", SEEDS)
def test_each_allocation_may_fail(seed, tmp_path):
    graph = random_graph(seed, quantises=False)
    fail_each_allocation(graph.model(), graph.feed, tmp_path)


def test_each_allocation_of_sizing_outputs_may_fail(tmp_path):
    nodes = [
        *suppression("boxes", "scores", "kept"),
        node("Slice", "kept zero two", "best"),
        node("NonZero", "best", "places"),
        node("Unique", "scores", "distinct"),
    ]
    feed = scored_boxes(80, 0)
    fail_each_allocation(make_model(nodes, feed, "places distinct", NUMBERS), feed, tmp_path)


def test_each_allocation_of_a_growing_loop_may_fail(tmp_path):
    fail_each_allocation(growing_loop("before total"), {"trips": np.array(3), "x": random(2, 5)}, tmp_path)


def test_each_allocation_of_a_prelude_may_fail(tmp_path):
    b = Builder()
    large = b.Expand(b.Cast(b.size("k", 2), to=FLOAT), b.shape(b.Mul(b.size("k", 2), 12000)))  # So it is planned.
    b.Attention("q", "q", "q", b.Tile(b.ReduceMax(large), [4]), "k", "v", to_names=["y", "present_k", "present_v"])
    feed = {"q": random(1, 1, 1, 1), "k": random(1, 1, 3, 1), "v": random(1, 1, 3, 1, seed=1)}
    fail_each_allocation(make_model(b.nodes, feed, "y present_k present_v", b.weights, 23), feed, tmp_path)


@pytest.mark.parametrize("rows", [1, 2])  # The node refuses queries of more rows than the cache has.
def test_each_allocation_of_raising_attention_may_fail(rows, tmp_path):
    b = Builder()
    keys, values = (b.Concat(part, "new", axis=2, to_names=[f"present_{part}"]) for part in "kv")
    mask = b.additive(b.causal_mask(b.size("k", 2), b.size("q", 2)))
    b.Identity(b.attend("q", keys, values, mask), to_names=["y"])
    feed = {"q": random(rows, 1, 2, 2), "new": random(1, 1, 2, 2), "k": random(1, 1, 3, 2), "v": random(1, 1, 3, 2)}
    fail_each_allocation(make_model(b.nodes, feed, "y present_k present_v", b.weights), feed, tmp_path)


def test_each_allocation_of_reporting_on_padding_may_fail(tmp_path):
    model = attention(queries="given")
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info("z"))
    fail_each_allocation(model, padded_feed(), tmp_path)


def test_each_allocation_of_packing_tokens_may_fail(tmp_path):
    net = Net(batch=1)
    net.feed["mask"] = net.feed["mask"].astype("f")  # or it would become a constant
    x = disentangled(net, "x")
    last = net.GatherElements(x, net.Expand(net.Reshape(net.ArgMin("mask", axis=1), [1, 1, 1]), [8]), axis=1)
    fail_each_allocation(net.model(net.mean(x), net.Gather(x, 0, axis=1), last), net.feed, tmp_path)


def test_each_allocation_of_skipping_rows_and_keeping_constants_may_fail(tmp_path):
    b, feed = Builder(), {"x": random(1, 1, 40, 2), "at": random(2)}
    places = b.Cast(b.Range(0, b.size("x", 2), 1), to=FLOAT)
    bias = b.Neg(b.Expand(b.Sub(b.Unsqueeze(places, [1]), places), [1, 2, 40, 40]))
    wide = b.Expand("x", [1, 2, 40, 2])
    y = b.Tanh(b.Attention(b.Attention(wide, wide, wide, bias), wide, wide, is_causal=1))
    at = b.Cast(b.Reshape(b.ArgMax("at"), [1, 1]), to=onnx.TensorProto.INT32)
    z = b.dense("dense", b.Reshape("x", [10, 8]), 3, 8)
    b.Add(
        b.GatherND(z, b.Cast(at, to=onnx.TensorProto.INT64)),
        b.Add(b.Gather(z, at), b.Gather(z, [4, 1, 9])),
        to_names=["z"],
    )
    b.Slice(y, [-1], [40], [2], to_names=["y"])
    fail_each_allocation(make_model(b.nodes, feed, "y z", b.weights, 23), feed, tmp_path)


def test_each_allocation_of_quantising_may_fail(tmp_path):
    net = conv_nets.Net(channels=2)
    x = net.conv("x", 2)
    x = net.add("Flatten", net.conv(net.concat(x, net.add("Add", x, net.conv(x, 2))), 8))
    dense = net.add("MatMul", x, net.constant(random(32, 33)))
    feed = net.feed(batch=1, size=2)
    session = open_session(make_model(net.nodes, feed, dense, net.weights))
    session.set_choices(
        {
            "layers": dict.fromkeys(net.convs, "int8") | {dense: "w4"},
            "calibration": conv_nets.calibrate(net, net.feed(batch=64, size=2)),
        }
    )
    session.save(tmp_path / "net.ferrule")
    fail_each_allocation_of_file(tmp_path / "net.ferrule")


def test_each_allocation_of_a_tabular_model_may_fail(tmp_path):
    rng, feed = np.random.default_rng(0), {"x": random(2, 5)}
    trees = by_ids([grow(rng, 6, lambda: {0: 0.5, 2: rng.random()}, MODES)], "class")
    ones = [1.0] * 3
    machine = {"vectors_per_class": [1] * 3, "support_vectors": ones * 3, "coefficients": ones * 2, "rho": ones}
    machine |= {"kernel_type": "RBF", "prob_a": ones, "prob_b": ones, "classlabels_ints": [3, 4, 5]}
    nodes = [
        node("TreeEnsembleClassifier", "x", "word votes", domain=ML, classlabels_strings=list("abc"), **trees),
        node("SVMClassifier", "votes", "label scores", domain=ML, **machine),
        node("ZipMap", "scores", "maps", domain=ML, classlabels_strings=list("cab")),
        node("CategoryMapper", "word", "number", domain=ML, cats_strings=["a"], cats_int64s=[1]),
    ]
    fail_each_allocation(make_model(nodes, feed, "label maps number"), feed, tmp_path)
