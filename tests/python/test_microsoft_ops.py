"""The com.microsoft operators against ONNX Runtime, alone and as its optimisers leave them in a model."""

import functools
import itertools
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
import single_op
from single_op import MICROSOFT, i32, i64, integers, scales
from small_models import convolutional_model, operators_of, transformer_model
from support import assert_close, make_model, node, open_session, random, relative_error, run_ferrule, run_onnxruntime

check = functools.partial(single_op.check, domain=MICROSOFT)
BATCH, LENGTH, HEADS, SIZE = 2, 5, 4, 16
WIDTH = HEADS * SIZE


def test_gelu_family():
    x, bias = 2 * random(3, 10), random(10)
    check("Gelu", [x])
    check("BiasGelu", [x, bias])
    check("FastGelu", [x])
    check("FastGelu", [x, bias])
    check("QuickGelu", [x])
    check("QuickGelu", [x], alpha=1.0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 1e-3)])
def test_skip_norms(dtype, tolerance):
    x, gamma, beta, bias = random(2, 3, 8, dtype=dtype), *(random(8, seed=i, dtype=dtype) for i in range(3))
    keywords = {"outputs": ["y", "", "", "sum"], "tolerance": tolerance, "epsilon": 1e-3}
    for skip in (random(2, 3, 8, seed=1, dtype=dtype), random(3, 8, dtype=dtype)):
        check("SkipLayerNormalization", [x, skip, gamma, beta, bias], **keywords)
        check("SkipLayerNormalization", [x, skip, gamma], **keywords)
        check("SkipSimplifiedLayerNormalization", [x, skip, gamma, bias], **keywords)


@pytest.mark.parametrize("op", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_skip_norms_give_their_statistics(op):
    check(op, [3 + random(2, 3, 8), random(3, 8), random(8), random(8, seed=1)], outputs=4, epsilon=0.1)
    check(op, [random(5, 8), random(5, 8, seed=1), random(8)], outputs=["y", "", "factors"])


@pytest.mark.parametrize("axis", [-1, 1, 0])
def test_simplified_norm_gives_its_statistic(axis):
    x = random(2, 3, 8)
    check("SimplifiedLayerNormalization", [x, random(*x.shape[axis:])], outputs=2, axis=axis, domain="")


@pytest.mark.parametrize("padding", [{}, {"pads": [1, 0, 1, 1]}, {"auto_pad": "VALID"}, {"auto_pad": "SAME_UPPER"}])
@pytest.mark.parametrize("channels_last", [0, 1])
def test_quantised_average_counts_all_of_an_overhanging_window(padding, channels_last):
    """The levels are multiples of the window's area, so no average is rounded."""
    scale, zero = np.float32(0.5), np.uint8(90)
    inputs = [9 * integers(np.uint8, 1, 6, 8, 6, low=0, high=28), scale, zero, scale, zero]
    window = {"kernel_shape": [3, 3], "strides": [2, 3], "ceil_mode": 1, "count_include_pad": 1}
    check("QLinearAveragePool", inputs, channels_last=channels_last, **window, **padding)


def test_quantised_table_gives_zeros_outside_its_rows():
    check("GatherBlockQuantized", [integers(np.uint8, 4, 32), i64(0, 4, -1, -5), scales(4, 2)], block_size=16, bits=8)


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float4_e2m1fn])
@pytest.mark.parametrize(("shape", "block"), [((4, 2), 16), ((1, 2), 16), ((4, 1), 0), ((1, 1), 0)])
def test_quantised_table_of_floats(dtype, shape, block):
    nodes = [node("GatherBlockQuantized", "table rows scales", "y", domain=MICROSOFT, block_size=block)]
    feed = {"rows": i64([3, 0], [-2, 1])}
    model = make_model(nodes, feed, "y", {"table": random(4, 32).astype(dtype), "scales": scales(*shape)}, opset=23)
    assert_close(run_ferrule(model, feed, backends=["cpu"]), run_onnxruntime(model, feed))


@pytest.mark.parametrize("constant", [False, True])
def test_low_bit_product_with_its_projection_left_out(constant):
    inputs = ["a", "b", "s"] if constant else ["a", "b", "s", "", "", "bias"]
    nodes = [node("MatMulNBits", inputs, "y", domain=MICROSOFT, K=32, N=3, block_size=16)]
    empty = {"b": np.zeros((0, 2, 8), np.uint8), "s": np.zeros(0, np.float32)}
    feed = {"a": random(2, 32)} | ({} if constant else empty)
    model = make_model(nodes, feed, "y", empty if constant else {"bias": random(3)})
    assert_close(run_ferrule(model, feed), run_onnxruntime(model, feed))


def test_embed_layer_normalization():
    words, segments = integers(np.int32, 2, 3, low=0, high=9), i32([0, 0, 1], [0, 1, 1])
    tables, norm = [random(10, 8), random(6, 8), random(2, 8)], [random(8), random(8, seed=1)]
    check("EmbedLayerNormalization", [words, segments, *tables, *norm, i32([1, 1, 1], [1, 0, 0])], outputs=3)
    check("EmbedLayerNormalization", [words, None, *tables[:2], None, *norm, None, i32([5, 2, 0])], outputs=2)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("has_segments", [True, False])
def test_quantised_embed_layer_normalization(dtype, has_segments):
    ids = [integers(np.int32, 2, 3, low=0, high=9), i32([0, 0, 1], [0, 1, 1]) if has_segments else None]
    weights = [integers(dtype, *shape) for shape in [(10, 8), (6, 8), (2, 8), (8,), (8,)]]
    steps = [np.array(0.01 * (i + 1), np.float32) for i in range(5)]
    zeros = [np.array(7 * i + 1, dtype) for i in range(5)]
    if not has_segments:
        weights[2] = steps[2] = zeros[2] = None
    check("QEmbedLayerNormalization", [*ids, *weights, i32([1, 1, 1], [1, 0, 0]), *steps, *zeros], outputs=2)


@pytest.mark.parametrize("flags", list(itertools.product((0, 1), repeat=3)))
def test_fused_matmul(flags):
    attributes = dict(zip(("transA", "transB", "transBatchA"), flags, strict=True))
    check("FusedMatMul", [random(3, 3, 3, 3), random(3, 3, 3, 3, seed=1)], alpha=0.5, transBatchB=1, **attributes)
    a, b = random(2, *(4, 5)[:: 1 - 2 * flags[0]]), random(*(5, 6)[:: 1 - 2 * flags[1]])
    check("FusedMatMul", [a, b], transA=flags[0], transB=flags[1])


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [("Relu", []), ("Tanh", []), ("LeakyRelu", [0.3]), ("Clip", [-0.5, 2.0]), ("HardSigmoid", [0.1, 0.4])],
)
def test_fused_conv_and_gemm(activation, parameters):
    listed = {"activation_params": parameters} if parameters else {}
    inputs = [random(1, 3, 6, 6), random(4, 3, 3, 3), random(4), random(1, 4, 6, 6)]
    check("FusedConv", inputs, activation=activation, pads=[1, 1, 1, 1], **listed)
    if activation != "Clip":
        named = dict(zip(("activation_alpha", "activation_beta"), parameters, strict=False))
        check("FusedGemm", [random(3, 5), random(4, 5), random(4)], activation=activation, transB=1, **named)


def masks(keys):
    flags = integers(np.int32, BATCH, keys, low=0, high=1) | np.eye(1, keys, dtype=np.int32)
    by_query = integers(np.int32, BATCH, LENGTH, keys, low=0, high=1) | np.eye(1, keys, dtype=np.int32)
    return [None, i32(keys, 3), flags, by_query]


@pytest.mark.parametrize("causal", [0, 1])
def test_attention(causal):
    inputs = [random(BATCH, LENGTH, 12), random(12, 3 * WIDTH) / 4, random(3 * WIDTH)]
    keywords = {"num_heads": HEADS, "unidirectional": causal}
    for mask in masks(LENGTH):
        check("Attention", [*inputs, mask, None, random(1, HEADS, LENGTH, LENGTH)], **keywords)
    for mask in masks(LENGTH + 3):
        check("Attention", [*inputs, mask, random(2, BATCH, HEADS, 3, SIZE)], outputs=2, scale=0.1, **keywords)


def test_attention_with_bounds_and_a_narrower_value():
    inputs = [random(BATCH, LENGTH, 12), random(12, 40) / 4, random(40), i32(5, 4, 1, 2)]
    check("Attention", inputs, num_heads=HEADS, qkv_hidden_sizes=[16, 16, 8], mask_filter_value=-3.0)


@pytest.mark.parametrize("causal", [0, 1])
def test_multi_head_attention(causal):
    q, k, v = (random(BATCH, LENGTH, WIDTH, seed=seed) for seed in range(3))
    past = [random(BATCH, HEADS, 3, SIZE, seed=seed) for seed in range(2)]
    keywords = {"num_heads": HEADS, "unidirectional": causal}
    for mask in masks(LENGTH):
        check("MultiHeadAttention", [q, k, v, random(3 * WIDTH), mask, random(BATCH, 1, LENGTH, LENGTH)], **keywords)
    check("MultiHeadAttention", [q, k, v, None, masks(LENGTH + 3)[2], None, *past], outputs=3, **keywords)


def test_multi_head_cross_attention():
    q, split = random(BATCH, LENGTH, WIDTH), [random(BATCH, HEADS, 7, SIZE, seed=seed) for seed in range(2)]
    check(
        "MultiHeadAttention", [q, random(BATCH, 7, WIDTH), random(BATCH, 7, 8), random(2 * WIDTH + 8)], num_heads=HEADS
    )
    check("MultiHeadAttention", [q, *split, random(3 * WIDTH)], num_heads=HEADS)


def test_multi_head_attention_unpacks_its_inputs():
    packed = random(BATCH, LENGTH, HEADS, 3, SIZE)
    apart = [packed[:, :, :, part].reshape(BATCH, LENGTH, WIDTH) for part in range(3)]
    expected = run_onnxruntime(*single_op.single_model("MultiHeadAttention", apart, domain=MICROSOFT, num_heads=HEADS))
    check("MultiHeadAttention", [packed], expected, num_heads=HEADS)
    check("MultiHeadAttention", [apart[0], packed[:, :, :, 1:]], expected, num_heads=HEADS)


def rotary_tables(half):
    angles = 3 * random(20, half)
    return [np.cos(angles), np.sin(angles)]


def grouped_inputs(length, held, capacity=None):
    """Row i of the batch has `held[i]` past keys, in a cache of `capacity`."""
    batch = len(held)
    new = [random(batch, length, heads * SIZE, seed=seed) for seed, heads in enumerate((HEADS, 2, 2))]
    past = [random(batch, 2, capacity or max(held), SIZE, seed=seed) for seed in range(2)]
    return [*new, *past, i32(*held) + length - 1, np.int32(max(held) + length)]


STEPS = {"prompt": (5, [0, 0]), "token": (1, [6, 3]), "chunk": (3, [4]), "roomy cache": (1, [2, 4], 9)}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    "attributes", [{}, {"local_window_size": 2}, {"softcap": 1.5, "scale": 0.7}, {"smooth_softmax": 1}]
)
def test_group_query_attention(step, attributes):
    check("GroupQueryAttention", grouped_inputs(*STEPS[step]), outputs=3, num_heads=HEADS, kv_num_heads=2, **attributes)


@pytest.mark.parametrize("step", STEPS)
def test_group_query_attention_rotated_packed_and_biased(step):
    inputs, keywords = grouped_inputs(*STEPS[step]), {"outputs": 3, "num_heads": HEADS, "kv_num_heads": 2}
    batch, length, _ = inputs[0].shape
    packed = [np.concatenate(inputs[:3], 2), None, None, *inputs[3:]]
    check("GroupQueryAttention", [*packed, *rotary_tables(8)], do_rotary=1, **keywords)
    positions = np.arange(length) + i64(7, 2)[:batch, None]
    check("GroupQueryAttention", [*inputs, *rotary_tables(8), positions], do_rotary=1, rotary_interleaved=1, **keywords)
    check(
        "GroupQueryAttention",
        [*inputs, None, None, None, random(batch, 1, length, inputs[6]), random(HEADS)],
        **keywords,
    )


def test_decoding_step_is_one_segment_with_fused_attention():
    """Published decoders derive both lengths from the attention mask."""
    feed = dict(zip(["q", "k", "v", "past_k", "past_v"], grouped_inputs(1, [6, 6]), strict=False))
    feed["mask"] = (np.arange(7) < [[7], [4]]).astype(np.int32)
    nodes = [
        node("ReduceSum", "mask axis", "count", keepdims=0),
        node("Sub", "count one", "last"),
        node("Shape", "mask", "shape"),
        node("Gather", "shape one", "length"),
        node("Cast", "length", "total", to=onnx.TensorProto.INT32),
        node(
            "GroupQueryAttention",
            "q k v past_k past_v last total",
            "y present_k present_v",
            domain=MICROSOFT,
            num_heads=HEADS,
            kv_num_heads=2,
        ),
    ]
    model = make_model(nodes, feed, "y present_k present_v", {"axis": i64(1), "one": np.int32(1)})
    session = open_session(model, backends=["cpu"])
    assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    assert sum("GroupQueryAttention" in "".join(each["nodes"]) for each in session.report()["segments"]) == 1
    assert "attention" in {step["kind"] for step in session.trace(feed)}


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved):
    for x, positions in itertools.product(
        (random(2, 3, WIDTH), random(2, HEADS, 3, SIZE)), (i64(4), i64([0, 5, 2], [9, 1, 1]))
    ):
        check("RotaryEmbedding", [x, positions, *rotary_tables(8)], interleaved=interleaved)
        check(
            "RotaryEmbedding",
            [x, positions, *rotary_tables(4)],
            interleaved=interleaved,
            num_heads=HEADS,
            rotary_embedding_dim=8,
        )


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "name"),
    [
        ("Attention", [random(1, 2, 4), random(4, 12), random(12)], {"num_heads": 2, "do_rotary": 1}, "do_rotary"),
        ("RotaryEmbedding", [random(1, 2, 16), i64(0), *rotary_tables(8)], {"scale": 2.0}, "scale"),
        ("FusedConv", [random(1, 1, 2, 2), random(1, 1, 1, 1)], {"activation": "Mish"}, "Mish"),
        (
            "GroupQueryAttention",
            [*grouped_inputs(1, [2]), *[None] * 5, scales(1)],
            {"num_heads": 4, "kv_num_heads": 2},
            "k_scale",
        ),
    ],
)
def test_unsupported_forms_are_refused_by_name(op, inputs, attributes, name):
    single_op.check_refused(op, inputs, name, domain=MICROSOFT, **attributes)


def assert_runs_like(model, feed, expected, tolerance):
    for backend in ("reference", "cpu"):
        assert_close(run_ferrule(model, feed, backends=[backend]), expected, tolerance)


@pytest.mark.parametrize(
    ("build", "fused"), [(convolutional_model, {"FusedConv"}), (transformer_model, {"FusedMatMul", "Gelu"})]
)
def test_models_saved_by_the_graph_optimiser(build, fused, tmp_path):
    import onnxruntime

    model, feed = build()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    optimised = onnx.load(options.optimized_model_filepath)
    assert fused <= operators_of(optimised)
    assert_runs_like(optimised, feed, run_onnxruntime(model, feed), 1e-5)


@pytest.mark.parametrize("attention", ["Attention", "MultiHeadAttention"])
def test_models_saved_by_the_transformer_optimiser(attention, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)  # the optimiser would spend seconds importing it, to no use
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.onnx_model_bert import BertOnnxModel

    model, feed = transformer_model()
    expected = run_onnxruntime(model, feed)
    options = FusionOptions("bert")
    options.use_multi_head_attention = attention == "MultiHeadAttention"
    optimiser = BertOnnxModel(model, num_heads=4, hidden_size=32)
    optimiser.optimize(options)
    optimiser.topological_sort()
    assert {attention, "SkipLayerNormalization", "BiasGelu"} <= operators_of(optimiser.model)
    assert_runs_like(optimiser.model, feed, expected, 1e-5)


@pytest.mark.parametrize("build", [convolutional_model, transformer_model])
def test_float16_models(build):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model, feed = build()
    exact = run_onnxruntime(model, feed)[0]
    halved = convert_float_to_float16(model, keep_io_types=True)
    allowed = 1.2 * relative_error(run_onnxruntime(halved, feed)[0], exact)
    assert relative_error(run_ferrule(halved, feed, backends=["cpu"])[0], exact) <= allowed
    # `reference` rounds after every node, as the graph is written, and the other two only where they must.
    assert relative_error(run_ferrule(halved, feed, backends=["reference"])[0], exact) <= 2 * np.finfo(np.float16).eps
