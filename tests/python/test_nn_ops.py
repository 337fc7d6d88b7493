"""Neural-network operators against ONNX Runtime and float64 NumPy, in forms that the ONNX node tests leave out."""

import itertools

import numpy as np
import pytest
from single_op import check, check_refused, f32, i32, i64, integers
from support import random


def softmax(x, axis=-1):
    exponentials = np.exp(x - x.max(axis, keepdims=True))
    return exponentials / exponentials.sum(axis, keepdims=True)


@pytest.mark.parametrize(
    ("x", "w", "attributes"),
    [
        ((2, 4, 77), (6, 2, 5), {"group": 2, "strides": [2], "dilations": [3], "pads": [4, 1]}),
        ((1, 3, 13, 11), (5, 3, 3, 2), {"strides": [2, 3], "auto_pad": "SAME_UPPER"}),
        ((1, 3, 13, 11), (5, 3, 4, 2), {"strides": [2, 1], "auto_pad": "SAME_LOWER"}),
        ((2, 6, 9, 9), (12, 1, 3, 3), {"group": 6, "pads": [1, 0, 2, 1]}),
        ((1, 20, 9, 9), (7, 20, 3, 3), {"auto_pad": "VALID"}),
        ((1, 2, 5, 6, 7), (3, 2, 2, 3, 2), {"dilations": [2, 1, 2], "pads": [1, 0, 1, 0, 1, 1]}),
        ((1, 2, 2, 2), (3, 2, 1, 1), {"pads": [2, 2, 2, 2]}),
    ],
)
def test_conv(x, w, attributes):
    check("Conv", [random(*x), random(*w), random(w[0])], **attributes)


@pytest.mark.parametrize(
    ("x", "w", "attributes"),
    [
        ((2, 4, 70), (4, 3, 4), {"group": 2, "strides": [2], "pads": [1, 2]}),
        ((1, 3, 5, 6), (3, 2, 3, 3), {"strides": [3, 2], "output_padding": [2, 1], "dilations": [1, 2]}),
        ((1, 3, 5, 6), (3, 2, 3, 4), {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
        ((1, 3, 5, 6), (3, 2, 3, 4), {"strides": [2, 2], "auto_pad": "SAME_LOWER"}),
        ((1, 3, 5, 6), (3, 2, 3, 3), {"strides": [2, 2], "output_shape": [10, 11]}),
        ((1, 2, 3, 4, 3), (2, 2, 2, 2, 3), {"strides": [2, 1, 2]}),
    ],
)
def test_conv_transpose(x, w, attributes):
    check("ConvTranspose", [random(*x), random(*w), random(w[1] * attributes.get("group", 1))], **attributes)


@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((2, 3, 10), {"kernel_shape": [3], "strides": [2], "pads": [1, 2], "ceil_mode": 1}),
        ((1, 3, 8, 9), {"kernel_shape": [3, 2], "strides": [2, 2], "auto_pad": "SAME_LOWER"}),
        ((1, 3, 8, 9), {"kernel_shape": [3, 3], "strides": [2, 3], "pads": [1, 1, 1, 1], "ceil_mode": 1}),
        ((1, 2, 9, 9), {"kernel_shape": [2, 3], "dilations": [3, 2], "pads": [1, 2, 0, 1]}),
        ((1, 2, 5, 4, 6), {"kernel_shape": [2, 3, 2], "strides": [2, 1, 3], "pads": [1, 1, 0, 0, 1, 1]}),
    ],
)
def test_pools(shape, attributes):
    x = random(*shape)
    check("MaxPool", [x], **attributes)
    check("MaxPool", [integers(np.int8, *shape)], **attributes)
    check("LpPool", [x], p=3, **attributes)
    for flag in (0, 1):
        check("MaxPool", [x], outputs=2, storage_order=flag, **attributes)
        check("AveragePool", [x], count_include_pad=flag, **attributes)
    for op in ("GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool"):
        check(op, [x], opset=21)


def test_max_unpool_into_a_larger_output():
    check(
        "MaxUnpool",
        [f32([[[5, 6], [7, 8]]]), i64([[[6, 8], [16, 18]]]), i64(1, 1, 5, 5)],
        kernel_shape=[2, 2],
        strides=[2, 2],
    )


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((5,), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 3, 5), (5,)),
        ((2, 1, 3, 131), (4, 131, 19)),
        ((3, 0), (0, 2)),
        ((0, 3), (3, 2)),
    ],
)
def test_matmul(a, b):
    for dtype, tolerance in ((np.float32, 1e-6), (np.float64, 1e-14), (np.float16, 1e-3)):
        x, w = random(*a, dtype=dtype), random(*b, seed=1, dtype=dtype)
        check("MatMul", [x, w], [x.astype(np.float64) @ w.astype(np.float64)], tolerance)
    x, w = integers(np.int64, *a, low=-(2**29), high=2**29), integers(np.int64, *b, low=0, high=2**28, seed=1)
    check("MatMul", [x, w], [x @ w])


@pytest.mark.parametrize("c", [(), (7,), (3, 1), (3, 7)])
def test_gemm(c):
    for trans_a, trans_b in itertools.product((0, 1), repeat=2):
        a, b = random(*(3, 5)[:: 1 - 2 * trans_a]), random(*(5, 7)[:: 1 - 2 * trans_b])
        check("Gemm", [a, b, random(*c)], transA=trans_a, transB=trans_b, alpha=0.5, beta=-2.0)
    a, b, addend = (integers(np.int64, *shape, low=0, high=2**30) for shape in ((3, 5), (5, 7), c))
    check("Gemm", [a, b, addend], [a @ b + addend])


def test_det():
    x = random(3, 6, 6, dtype=np.float64)
    check("Det", [x], [np.linalg.det(x)], 1e-12)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [11, 13])
def test_softmax_has_each_versions_meaning(op, opset):
    check(op, [random(2, 3, 5)], opset=opset)
    for axis in (0, 1, -1):
        check(op, [random(2, 3, 5)], opset=opset, axis=axis)


def test_normalisations():
    x, channels = random(2, 6, 3, 5), [random(6, seed=seed) for seed in range(3)]
    check("LayerNormalization", [x, random(3, 5), random(5)], outputs=3, axis=2)
    check("RMSNormalization", [x, random(5)], opset=23, epsilon=0.1)
    check("SimplifiedLayerNormalization", [x, random(5)], axis=-1, epsilon=0.1, stash_type=1)
    check("BatchNormalization", [x, *channels, random(6) ** 2], epsilon=0.01)
    check("BatchNormalization", [x, *(random(6, 3, 5, seed=i) ** 2 for i in range(4))], opset=7, spatial=0)
    check("InstanceNormalization", [x, *channels[:2]])
    check("LRN", [x], size=3, alpha=0.3, opset=13)
    check("LpNormalization", [x], axis=1, p=1, opset=13)
    groups = x.astype(np.float64).reshape(2, 3, -1)
    unit = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    scale, bias = channels[0][:3], channels[1][:3]
    by_group = (unit * scale[:, None] + bias[:, None]).reshape(x.shape)
    check("GroupNormalization", [x, scale, bias], [by_group], opset=18, num_groups=3)
    by_channel = unit.reshape(x.shape) * channels[0][:, None, None] + channels[1][:, None, None]
    check("GroupNormalization", [x, *channels[:2]], [by_channel], opset=21, num_groups=3)


GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def recurrent_inputs(op, directions, lengths):
    hidden, width = 5, GATES[op] * 5
    weights = [random(directions, *shape) / 2 for shape in ((width, 4), (width, hidden), (2 * width,))]
    inputs = [random(6, 3, 4), *weights, lengths, random(directions, 3, hidden)]
    return inputs + ([random(directions, 3, hidden, seed=1), random(directions, 3 * hidden)] if op == "LSTM" else [])


@pytest.mark.parametrize("op", GATES)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_recurrent_layers(op, direction):
    keywords = {"direction": direction, "hidden_size": 5, "outputs": 3 if op == "LSTM" else 2}
    directions = 1 + (direction == "bidirectional")
    for lengths in (None, i32(6, 2, 0)):
        check(op, recurrent_inputs(op, directions, lengths), **keywords)
    check(op, recurrent_inputs(op, directions, None)[:3], **keywords)
    check(op, recurrent_inputs(op, directions, None), clip=0.7, **keywords)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("GRU", {"linear_before_reset": 1}),
        ("LSTM", {"input_forget": 1}),
        ("RNN", {"activations": ["Relu"]}),
        ("GRU", {"activations": ["HardSigmoid", "Softsign"], "activation_alpha": [0.3], "activation_beta": [0.4]}),
        (
            "LSTM",
            {
                "activations": ["Sigmoid", "LeakyRelu", "ScaledTanh"],
                "activation_alpha": [0.1, 2.0],
                "activation_beta": [0.5],
            },
        ),
    ],
)
def test_recurrent_variants(op, attributes):
    check(op, recurrent_inputs(op, 1, None), hidden_size=5, outputs=2, **attributes)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("iij->ji", [(3, 3, 2)]),
        ("ba", [(2, 3)]),
        ("aB, Bc, cd -> da", [(2, 3), (3, 4), (4, 5)]),
        ("ij,kl->", [(2, 3), (4, 2)]),
        ("i...,j->j...i", [(2, 3, 4), (5,)]),
        ("ij,ij->i", [(3, 1), (3, 4)]),
        ("ij,jk->ik", [(3, 0), (0, 4)]),
        (",i", [(), (3,)]),
    ],
)
def test_einsum(equation, shapes):
    reals = [random(*shape, seed=i) for i, shape in enumerate(shapes)]
    check("Einsum", reals, [np.einsum(equation, *(each.astype(np.float64) for each in reals))], equation=equation)
    whole = [integers(np.int64, *shape, low=0, high=2**18) for shape in shapes]
    check("Einsum", whole, [np.einsum(equation, *whole)], equation=equation)


TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_resize(transform):
    x = random(1, 2, 7, 10)
    modes = [{"mode": "linear"}, {"mode": "cubic"}, {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5}]
    modes += [{"nearest_mode": each} for each in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")]
    for mode, target in itertools.product(modes, ([f32(1, 1, 2.5, 0.65)], [None, i64(1, 2, 1, 25)])):
        check("Resize", [x, None, *target], opset=19, coordinate_transformation_mode=transform, **mode)


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil"])
def test_resize_finds_ties_in_spite_of_rounding(rounding):
    for size, target in ((9, 150), (7, 18), (13, 30)):
        attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
        check("Resize", [random(1, 1, 1, size), None, None, i64(1, 1, 1, target)], opset=19, **attributes)


def test_resize_variants():
    x = random(1, 2, 9, 12)
    for mode in ("linear", "cubic"):
        check("Resize", [x, None, None, i64(4, 5)], opset=19, mode=mode, antialias=1, axes=[2, 3])
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
    for mode in ("nearest", "linear"):
        check("Resize", [x, f32(0, 0, 0.2, -0.3, 1, 1, 1.3, 0.9), None, i64(1, 2, 5, 6)], opset=19, mode=mode, **crop)
        check("Resize", [x, f32(1, 1, 0.7, 1.5)], opset=10, mode=mode)
        check("Resize", [x, f32(), f32(), i64(1, 2, 5, 20)], opset=11, mode=mode)
        check("Upsample", [x, f32(1, 1, 2, 1.5)], opset=9, mode=mode)
        check("Upsample", [x], opset=7, mode=mode, scales=[1.0, 1.0, 3.0, 2.0])
    check("Resize", [random(1, 2, 3, 4, 5), None, f32(1, 1, 2, 1.5, 2)], opset=19, mode="linear")
    check("Resize", [integers(np.uint8, 1, 4, 5, 3), None, f32(1, 2, 3, 1)], opset=19)
    check("Upsample", [x], [x.repeat(2, 2).repeat(3, 3)], opset=6, height_scale=2.0, width_scale=3.0)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [0, 1])
def test_grid_sample(padding, align_corners):
    keywords = {"padding_mode": padding, "align_corners": align_corners}
    for mode in ("linear", "nearest", "cubic"):
        check("GridSample", [random(2, 3, 4, 5), 1.5 * random(2, 6, 7, 2)], mode=mode, **keywords)
    check("GridSample", [random(1, 2, 3, 4, 5), random(1, 2, 3, 4, 3)], **keywords)


def test_regions():
    x, boxes = random(2, 3, 12, 14), f32([1, 2, 20, 15], [-6, -3, 8, 9], [9, 9, 9.5, 40])
    for mode, transform, samples in itertools.product(("avg", "max"), ("half_pixel", "output_half_pixel"), (0, 2)):
        attributes = {"mode": mode, "coordinate_transformation_mode": transform, "sampling_ratio": samples}
        check(
            "RoiAlign",
            [x, boxes, i64(1, 0, 1)],
            output_height=3,
            output_width=2,
            spatial_scale=0.5,
            opset=16,
            **attributes,
        )
    check("MaxRoiPool", [x, np.hstack([f32([1], [0], [1]), boxes])], pooled_shape=[3, 2], spatial_scale=0.5, opset=13)


@pytest.mark.parametrize("centred", [0, 1])
def test_non_max_suppression(centred):
    boxes, scores = np.abs(random(2, 60, 4)), random(2, 3, 60)
    for threshold in (None, f32(0.3), f32(99)):
        check("NonMaxSuppression", [boxes, scores, i64(9), f32(0.2), threshold], center_point_box=centred)


def test_deform_conv():
    inputs = [random(2, 4, 6, 7), random(6, 2, 3, 2), random(2, 24, 3, 6), random(6), random(2, 12, 3, 6)]
    check("DeformConv", inputs, group=2, offset_group=2, strides=[2, 1], pads=[1, 0, 1, 1], dilations=[1, 2])


def parts(z):
    return np.stack([z.real, z.imag], -1)


@pytest.mark.parametrize("length", [1, 7, 12, 64, 150])
def test_dft(length):
    x, n = random(2, 40, 3, 2, dtype=np.float64), np.int64(length)
    z, keywords = x[..., 0] + 1j * x[..., 1], {"opset": 17, "axis": 1, "tolerance": 1e-12}
    check("DFT", [x, n], [parts(np.fft.fft(z, length, 1))], **keywords)
    check("DFT", [x, n], [parts(np.fft.ifft(z, length, 1))], inverse=1, **keywords)
    check("DFT", [x[..., :1], n], [parts(np.fft.rfft(z.real, length, 1))], onesided=1, **keywords)
    check("DFT", [x, n], [np.fft.irfft(z, length, 1)[..., None]], onesided=1, inverse=1, **keywords)


def test_stft_and_mel():
    x, window = random(2, 100, 1), random(20)
    frames = np.lib.stride_tricks.sliding_window_view(x[..., 0].astype(np.float64), 20, 1)[:, ::7]
    check("STFT", [x, np.int64(7), window], [parts(np.fft.rfft(frames * window))])
    check("MelWeightMatrix", [np.int64(40), np.int64(400), np.int64(16000), np.float32(20), np.float32(7600)])


@pytest.mark.parametrize("causal", [0, 1])
def test_attention_with_masks_groups_and_a_cache(causal):
    q, k, v = random(2, 4, 3, 8), random(2, 2, 3, 8), random(2, 2, 3, 6)
    past = [random(2, 2, 4, 8), random(2, 2, 4, 6)]
    flat = [each.transpose(0, 2, 1, 3).reshape(2, 3, -1) for each in (q, k, v)]
    keywords = {"opset": 23, "outputs": 3, "is_causal": causal}
    for mask in (None, random(3, 7), random(2, 1, 3, 7) > -0.5):
        check("Attention", [q, k, v, mask, *past], **keywords)
        check("Attention", [*flat, mask, *past], q_num_heads=4, kv_num_heads=2, **keywords)


def test_attention_row_with_no_key_is_zero():
    mask = np.array([[True, False, True], [False, False, False]])
    check("Attention", [random(1, 2, 2, 4), random(1, 2, 3, 4), random(1, 2, 3, 4, seed=1), mask], opset=23)


def test_attention_in_float16_does_not_overflow():
    q, k, v = (100 * random(1, 2, 5, 64, seed=seed, dtype=np.float16) for seed in range(3))
    expected = softmax(q.astype(np.float64) @ k.astype(np.float64).swapaxes(2, 3) / 8) @ v
    check("Attention", [q, k, v], [expected], 1e-3, opset=23)


X = random(1, 4, 6, 6)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("Conv", [X, random(2, 3, 3, 3)], {}, "channels"),
        ("Conv", [X, random(2, 4, 3, 3), random(3)], {}, r"needs \[2\]"),
        ("Conv", [X, random(2, 4, 9, 3)], {}, "does not fit"),
        ("Conv", [X, random(2, 4, 3, 3)], {"strides": [0, 1]}, "strides"),
        ("Conv", [X, random(2, 4, 3, 3)], {"group": 0}, "groups"),
        ("Conv", [X, random(2, 4, 3, 3)], {"kernel_shape": [2, 2]}, "kernel_shape"),
        ("MaxPool", [X], {"kernel_shape": [2]}, "kernel_shape"),
        ("MaxPool", [X], {"kernel_shape": [2, 2], "auto_pad": "SAME"}, "auto_pad"),
        ("MaxUnpool", [X, integers(np.int64, *X.shape)], {"kernel_shape": [2, 2]}, "outside"),
        ("MatMul", [X, random(5, 2)], {}, "cannot multiply"),
        ("LayerNormalization", [X, random(5)], {}, "broadcast"),
        ("Softmax", [X], {"axis": 4}, "axis"),
        ("GRU", recurrent_inputs("GRU", 1, i32(1, 7, 1)), {"hidden_size": 5}, "sequence length"),
        ("Einsum", [X], {"equation": "ab->a"}, "does not fit"),
        ("Einsum", [random(2, 3, 4), random(4, 5)], {"equation": "ij,jk->ik"}, "does not fit|perm"),
        ("Einsum", [X], {"equation": "abcd->e"}, "new one"),
        ("Resize", [X, None, f32(1, 1, np.nan, 1)], {}, "scale"),
        ("RoiAlign", [X, f32([0, 0, 1, 1]), i64(1)], {}, "batch index"),
        ("NegativeLogLikelihoodLoss", [random(2, 3), i64(0, 3)], {}, "target 3"),
    ],
)
def test_bad_input_is_named(op, inputs, attributes, message):
    check_refused(op, inputs, message, **attributes)
