"""What ferrule.Attention gives its source operators, against float64 NumPy and ONNX Runtime."""

import numpy as np
import pytest
from decoders import decoder
from gpu_support import GPU, open_on_gpu, step_kinds
from single_op import MICROSOFT, check_refused, i32, i64, single_model
from support import assert_close, make_model, node, open_session, random, run_onnxruntime

import ferrule

F32 = np.float32
BACKENDS = ["reference", "cpu"]


def open_on(backend, model, **options):
    if backend == GPU:
        return open_on_gpu(model, **options)
    return open_session(model, backends=[backend], require_full=True, **options)


# ---- GroupQueryAttention in float64 ----

GROUPED_INPUTS = "q k v past_k past_v last total cos sin positions bias sinks k_scale v_scale q_norm k_norm counts"


def grouped_model(feed, **attributes):
    names = [name if name in feed else "" for name in GROUPED_INPUTS.split()]
    while not names[-1]:
        names.pop()
    nodes = [node("GroupQueryAttention", names, "y present_k present_v", domain=MICROSOFT, **attributes)]
    outputs = dict.fromkeys(["y", "present_k", "present_v"], (feed["q"].dtype, None))
    return make_model(nodes, {name: (array.dtype, None) for name, array in feed.items()}, outputs)


def rotated(x, cos, sin, interleaved):
    """`x` is [length, heads, size], and the tables [length, rotated / 2]."""
    half, cos, sin, y = cos.shape[-1], cos[:, None], sin[:, None], x.copy()
    re, im = (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else (slice(half), slice(half, 2 * half))
    y[..., re], y[..., im] = x[..., re] * cos - x[..., im] * sin, x[..., re] * sin + x[..., im] * cos
    return y


def grouped_attention(feed, num_heads, kv_num_heads, **attributes):
    """The three outputs, and which rows of the first are not padding."""
    dtype, x = feed["q"].dtype, {name: a.astype(np.float64) if a.dtype.kind == "f" else a for name, a in feed.items()}
    batch, queries, _ = x["q"].shape
    size, total, window = x["past_k"].shape[3], int(x["total"]), attributes.get("local_window_size", 0)
    joined = np.concatenate([x[name] for name in "qkv" if name in x], 2).reshape(batch, queries, -1, size)
    presents = np.zeros((2, batch, kv_num_heads, max(total, x["past_k"].shape[2]), size))
    y, defined = np.zeros((batch, queries, num_heads, size)), np.zeros((batch, queries), bool)
    for row, length in enumerate(x["last"] + 1):
        count = x["counts"][row] if "counts" in x else queries
        is_prompt = total == queries and "counts" not in x
        start = 0 if is_prompt else length - count
        q, k, v = np.split(joined[row, :count], [num_heads, num_heads + kv_num_heads], 1)
        if "q_norm" in x:
            shared = attributes.get("qk_norm_epsilon", 1e-6)
            q, k = (
                a
                / np.sqrt((a * a).mean(-1, keepdims=True) + attributes.get(f"{n}_norm_epsilon", shared))
                * x[f"{n}_norm"]
                for n, a in (("q", q), ("k", k))
            )
        if "cos" in x:
            at = start + np.arange(count)
            if "positions" in x:
                at = x["positions"][0, 0] + at if is_prompt else x["positions"][row, :count]
            q, k = (rotated(a, x["cos"][at], x["sin"][at], attributes["rotary_interleaved"]) for a in (q, k))
        for present, past, added in zip(presents, (x["past_k"], x["past_v"]), (k, v), strict=True):
            present[row, :, :start] = past[row, :, :start]
            present[row, :, start : start + count] = added.astype(dtype).swapaxes(0, 1)
        keys, values = np.repeat(presents[:, row, :, :length], num_heads // kv_num_heads, 1)
        for i in range(min(count, length)):
            scores = np.einsum("hd,htd->ht", q[i], keys) * attributes.get("scale", size**-0.5)
            if cap := attributes.get("softcap"):
                scores = np.tanh(scores / cap) * cap
            if "bias" in x:
                scores += np.broadcast_to(x["bias"], (batch, num_heads, queries, total))[row, :, i, :length]
            if attributes.get("causal", 1):
                scores[:, start + i + 1 :] = -np.inf
                scores[:, : max(0, start + i + 1 - window) if window else 0] = -np.inf
            raised = np.exp(scores)
            sums = raised.sum(1) + (np.exp(x["sinks"]) if "sinks" in x else 0)
            y[row, i], defined[row, i] = np.einsum("ht,htd->hd", raised / sums[:, None], values), True
    return [y.reshape(batch, queries, -1), *presents], defined


def draw_grouped(rng, dtype=F32, **fixed):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def reals(*shape):
        return rng.standard_normal(shape).astype(dtype)

    def wants(option):
        return fixed.get(option, pick(False, False, True))

    batch, (heads, groups), size = pick(1, 3), pick((4, 4), (6, 2), (5, 1)), pick(16, 48, 64)
    queries, held = pick(1, 1, 3, 19, 70), pick(0, 2, 63, 150)
    total, lengths = held + queries, rng.integers(0, held, batch, endpoint=True) + queries
    if not held:
        lengths = rng.integers(1, queries, batch, endpoint=True)
    lengths[-1] = total
    feed = {"q": reals(batch, queries, heads * size)} | {name: reals(batch, queries, groups * size) for name in "kv"}
    if wants("packed"):
        feed = {"q": np.concatenate(list(feed.values()), 2)}
    room = pick(held, total, total + 5)
    feed |= {name: reals(batch, groups, room, size) for name in ("past_k", "past_v")}
    feed |= {"last": (lengths - 1).astype(np.int32), "total": np.array(total, np.int32)}
    attributes = {"num_heads": heads, "kv_num_heads": groups} | pick({}, {"softcap": 1.5}) | pick({}, {"scale": 0.1})
    attributes |= pick({}, {"local_window_size": pick(1, 7, 66)})
    if wants("counts"):
        counts = rng.integers(0, queries, batch, endpoint=True)
        lengths = np.maximum(rng.integers(0, held, batch, endpoint=True) + counts, 1)
        counts = np.maximum(counts, lengths - held)
        feed |= {"last": (lengths - 1).astype(np.int32), "counts": counts.astype(np.int32)}
    elif "local_window_size" not in attributes and wants("sees_all"):
        attributes["causal"] = 0
    if fixed.get("rotary", pick(False, True)):
        angles = 3 * rng.standard_normal((total + 20, pick(size // 2, 8)))
        feed |= {"cos": np.cos(angles).astype(dtype), "sin": np.sin(angles).astype(dtype)}
        feed |= {"positions": rng.integers(0, 20, (batch, queries))} if wants("positions") else {}
        attributes |= {"do_rotary": 1, "rotary_interleaved": pick(0, 1)}
    if wants("norms"):
        feed |= {"q_norm": reals(size), "k_norm": reals(size)}
        attributes |= pick({}, {"qk_norm_epsilon": 0.5}, {"qk_norm_epsilon": 0.5, "k_norm_epsilon": 2.0})
    feed |= {"bias": reals(pick(1, batch), pick(1, heads), queries, total)} if wants("bias") else {}
    feed |= {"sinks": reals(heads)} if wants("sinks") else {}
    return feed, attributes


def check_grouped(run, feed, attributes, tolerance=1e-5):
    expected, defined = grouped_attention(feed, **attributes)
    got = run(grouped_model(feed, **attributes), feed)
    assert [each.dtype for each in got] == [feed["q"].dtype] * 3
    live = (np.arange(got[1].shape[2]) <= feed["last"][:, None])[:, None, :, None]
    for one, other, mask in zip(got, expected, [defined[..., None], live, live], strict=True):
        try:
            assert_close(np.where(mask, one, 0), np.where(mask, other, 0), tolerance)
        except AssertionError as error:
            raise AssertionError(f"{ {name: a.shape for name, a in feed.items()} } {attributes}") from error


def runner(backend, **options):
    return lambda model, feed: open_on(backend, model, **options).run(None, feed)


@pytest.mark.parametrize(("backend", "draws"), [("reference", 40), ("cpu", 120), (GPU, 2)])
def test_grouped_attention_with_any_options(backend, draws):
    rng = np.random.default_rng(0)
    for draw in range(draws):
        check_grouped(runner(backend, threads=1 + draw % 2), *draw_grouped(rng))


@pytest.mark.parametrize("backend", BACKENDS)
def test_grouped_attention_in_float16(backend):
    rng = np.random.default_rng(1)
    for _ in range(15):
        check_grouped(runner(backend), *draw_grouped(rng, np.float16), tolerance=2e-3)


def test_onnxruntime_agrees_with_the_float64_oracle():
    """It takes several queries after a past only for a batch of one, or with `query_seqlens`."""
    rng = np.random.default_rng(2)
    for _ in range(40):
        check_grouped(run_onnxruntime, *draw_grouped(rng, counts=True, norms=False))


def test_a_gpu_takes_every_option_of_grouped_attention_at_once():
    options = dict.fromkeys(["packed", "counts", "rotary", "positions", "norms", "bias", "sinks"], True)
    check_grouped(runner(GPU), *draw_grouped(np.random.default_rng(3), **options))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"counts": i32(3)}, "query_seqlens"),
        ({"counts": i32(-1)}, "query_seqlens"),
        ({"counts": i32(0), "last": i32(4)}, "seqlens_k"),
        ({"positions": i64(0, 9)[None]}, "out of range"),
        ({"positions": i64(0, -1)[None]}, "out of range"),
        ({"q_norm": random(16)}, "k_norm_weight"),
        ({"q_norm": random(8), "k_norm": random(8)}, "shape"),
        ({"past_k": random(1, 1, 3, 8)}, "shape"),
        ({"bias": random(1, 1, 2, 6)}, "broadcast"),
    ],
)
@pytest.mark.parametrize("backend", BACKENDS)
def test_bad_grouped_inputs_are_errors(backend, change, message):
    feed = {name: random(1, 2, 16) for name in "qkv"} | {name: random(1, 1, 3, 16) for name in ("past_k", "past_v")}
    feed |= {"last": i32(4), "total": np.array(5, np.int32), "cos": random(9, 8), "sin": random(9, 8)} | change
    with pytest.raises(ferrule.Error, match=message):
        runner(backend)(grouped_model(feed, num_heads=1, kv_num_heads=1, do_rotary=1), feed)


# ---- A cache that TensorScatter writes ----


def scattered_model(feed, outputs="y keys values", between=(), **attributes):
    nodes = [
        node("TensorScatter", "past_k k starts", "keys"),
        node("TensorScatter", "past_v v starts", "values"),
        *between,
        node("Attention", ["q", "keys", "values", "mask" if "mask" in feed else "", "", "", "n"], "y", **attributes),
    ]
    return make_model(nodes, {name: (a.dtype, [None] * a.ndim) for name, a in feed.items()}, outputs, opset=24)


def scattered_feed(queries=3, room=80, starts=(0, 70)):
    feed = {"q": random(2, 4, queries, 16), "k": random(2, 2, queries, 16), "v": random(2, 2, queries, 8)}
    feed |= {"past_k": random(2, 2, room, 16, seed=1), "past_v": random(2, 2, room, 8, seed=1)}
    return feed | {"starts": i64(*starts), "n": i64(*starts) + queries}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("masked", [False, True])
def test_attention_writes_a_scattered_cache(backend, causal, masked):
    feeds = [scattered_feed(), scattered_feed(1, 80, (79, 5)), scattered_feed(9, 9, (0, 0))]
    feeds[1]["n"] = i64(40, 70)  # the live length need not follow the write index
    for feed in feeds:
        feed |= {"mask": random(feed["q"].shape[2], feed["past_k"].shape[2])} if masked else {}
        model = scattered_model(feed, is_causal=causal)
        session = open_on(backend, model)
        assert_close(session.run(None, feed), run_onnxruntime(model, feed))
        assert backend != "cpu" or step_kinds(session, feed) == ["attention"]


@pytest.mark.parametrize("reader", ["Shape", "Neg"])
def test_a_scattered_cache_may_be_read_before_the_attention(reader):
    feed = scattered_feed()
    model = scattered_model(feed, "y read", [node(reader, "keys", "read")])
    assert_close(open_on("cpu", model).run(None, feed), run_onnxruntime(model, feed))


@pytest.mark.parametrize("start", [-1, 78, 2**62])
def test_a_write_outside_a_scattered_cache_is_an_error(start):
    feed = scattered_feed(starts=(0, start))
    with pytest.raises(ferrule.Error, match="room for 3 new keys"):
        open_on("cpu", scattered_model(feed)).run(None, feed)


@pytest.mark.parametrize("backend", [*BACKENDS, GPU])
def test_values_that_a_cache_does_not_hold_may_be_anything(backend):
    inputs = [random(2, 2, 3, 16), random(2, 2, 9, 16), random(2, 2, 9, 8), None, None, None, i64(4, 6)]
    model, feed = single_model("Attention", inputs, opset=24)
    expected = run_onnxruntime(model, feed)
    feed["in2"][:, :, 6:] = np.nan
    assert_close(open_on(backend, model).run(None, feed), expected)


# ---- The operator in a graph ----


def decoding_step(batch=1, dtype=F32, **attributes):
    feed = {
        "q": random(batch, 1, 128, dtype=dtype),
        "last": np.full(batch, 9, np.int32),
        "total": np.array(10, np.int32),
    }
    feed |= {
        name: random(batch, 2, 9, 16, seed=len(name) + i, dtype=dtype) for i, name in enumerate(["past_k", "past_v"])
    }
    feed |= {name: random(16, 8, seed=i, dtype=dtype) for i, name in enumerate(["cos", "sin"])}
    return grouped_model(feed, num_heads=4, kv_num_heads=2, do_rotary=1, **attributes), feed


def test_grouped_attention_is_one_node_and_one_step_on_cpu():
    model, feed = decoding_step(local_window_size=4, softcap=2.0)
    session = open_on("cpu", model)
    assert step_kinds(session, feed) == ["attention"]
    (segment,) = session.report(dry_run=True)["segments"]
    assert len(segment["nodes"]) == 1
    assert session.verify(feed)["first_difference"] is None


@pytest.mark.parametrize("form", ["grows", "buffer"])
@pytest.mark.parametrize("mask", [None, "flags", "ends"])
def test_one_engine_serves_every_step_of_multi_head_attention(form, mask):
    inputs = {"x": (F32, ["batch", 1, 32])} | dict.fromkeys("kv", (F32, ["batch", 2, "past", 16]))
    inputs |= {"mask": (np.int32, ["batch", "total"] if mask == "flags" else ["batch"])} if mask else {}
    inputs |= {"held": (np.int32, [1])} if form == "buffer" else {}
    names = ["x", "x", "x", "", "mask" if mask else "", "", "k", "v"] + ["held"] * (form == "buffer")
    layer = node("MultiHeadAttention", names, "y k2 v2", domain=MICROSOFT, num_heads=2, unidirectional=1)
    model = make_model([layer], inputs, dict.fromkeys(["y", "k2", "v2"], (F32, None)))
    session = open_on("cpu", model)
    for held in range(2, 9):
        feed = {"x": random(2, 1, 32, seed=held), "held": i32(held)}
        feed |= {name: random(2, 2, 12 if form == "buffer" else held, 16, seed=ord(name)) for name in "kv"}
        feed["mask"] = i32(held, 2) if mask == "ends" else (np.arange(held + 1) != i32(1, 2)[:, None]).astype(np.int32)
        feed = {name: feed[name] for name in inputs}
        assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    assert session.stats()["compiles"] == 1


@pytest.mark.parametrize("op", ["Attention", "MultiHeadAttention"])
def test_one_engine_serves_cross_attention_to_keys_of_any_length(op):
    inputs = {"x": (F32, ["batch", 3, 32])} | dict.fromkeys("kv", (F32, ["batch", 2, "source", 16]))
    layer = node(op, "x k v bias", "y", domain=MICROSOFT, num_heads=2)
    if op == "Attention":
        layer, inputs["x"] = node(op, "x k v", "y"), (F32, ["batch", 2, 3, 16])
    model = make_model([layer], inputs, {"y": (F32, None)}, {"bias": random(96)}, opset=23)
    session = open_on("cpu", model)
    for length in (70, 1, 9):
        feed = {
            "x": random(2, *inputs["x"][1][1:]),
            "k": random(2, 2, length, 16),
            "v": random(2, 2, length, 16, seed=1),
        }
        assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    assert session.stats()["compiles"] == 1


def test_costs_and_dry_runs_find_a_head_size_that_the_model_leaves_open():
    """onnxruntime-genai's builder declares its pasts so."""
    declared, left_open = decoder("genai").model, decoder("genai").model
    for port in left_open.graph.input:
        if port.name.startswith("past"):
            port.type.tensor_type.shape.dim[3].dim_param = "size"
    segments = [open_on("cpu", model).report(dry_run=True)["segments"][0] for model in (declared, left_open)]
    assert [segment["dry_run"] for segment in segments] == ["passed"] * 2
    assert segments[0]["flops"] == segments[1]["flops"] > 0


def test_a_float16_cache_is_not_converted_on_cpu():
    model, feed = decoding_step(dtype=np.float16)
    steps = open_on("cpu", model).trace(feed)
    cache_bytes = feed["past_k"].nbytes
    assert [step["kind"] for step in steps if step["bytes"] >= 3 * cache_bytes] == ["attention"]


@pytest.mark.parametrize("op", ["Attention", "GroupQueryAttention", "MultiHeadAttention"])
def test_a_gpu_fuses_causal_masks_windows_and_soft_caps(op):
    inputs = [random(1, 200, 32, seed=seed) for seed in range(3)]
    attributes = {
        "Attention": {"q_num_heads": 2, "kv_num_heads": 2, "is_causal": 1, "left_window_size": 9, "softcap": 2.0},
        "GroupQueryAttention": {"num_heads": 2, "kv_num_heads": 2, "local_window_size": 9, "softcap": 2.0},
        "MultiHeadAttention": {"num_heads": 2, "unidirectional": 1},
    }[op] | ({} if op == "Attention" else {"domain": MICROSOFT})
    inputs += [None, None, i32(199), np.int32(200)] if op == "GroupQueryAttention" else []
    model, feed = single_model(op, inputs, opset=25, outputs=3 if op == "GroupQueryAttention" else 1, **attributes)
    session = open_on_gpu(model)
    assert_close(session.run(None, feed), open_on("reference", model).run(None, feed))
    steps = session.trace(feed)
    assert "attention" in [step["kind"] for step in steps]
    assert not {"softmax", "product"} & {step["kind"] for step in steps}


def test_a_batch_of_grouped_attention_is_split():
    _, feed = decoding_step(5)
    feed["last"] = i32(9, 3, 0, 7, 9)
    model = grouped_model(feed, num_heads=4, kv_num_heads=2, do_rotary=1)
    weights = {name: feed.pop(name) for name in ("total", "cos", "sin")}
    inputs = {name: (array.dtype, ["batch", *array.shape[1:]]) for name, array in feed.items()}
    model = make_model(model.graph.node, inputs, "y present_k present_v", weights)
    session = open_on("cpu", model, batch_split=2)
    assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    assert session.report()["batch_split"]["split_runs"] == 1


def test_excluding_onnxs_attention_leaves_grouped_attention_alone():
    model, feed = decoding_step()
    for name, backend in [("Attention", "cpu"), ("GroupQueryAttention", "reference")]:
        session = open_session(model, backends=["cpu"], exclude_ops=[name])
        assert_close(session.run(None, feed), run_onnxruntime(model, feed))
        assert {segment["backend"] for segment in session.report()["segments"]} == {backend}


@pytest.mark.parametrize("attributes", [{}, {"heads": 1, "packed": 1}, {"heads": "many", "scale": 3}])
def test_a_model_cannot_name_the_inner_operator(attributes):
    check_refused(
        "Attention", [random(1, 2, 12)] * 3, "ferrule.Attention|Attention.*not know", domain="ferrule", **attributes
    )
