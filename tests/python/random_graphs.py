"""Seeded random graphs, made of the patterns that `cpu` fuses and of near misses of them.

Values are kept near 1, so that rounding errors stay small. Steps with jumps (comparisons, quantisation) read only
values that every runtime computes exactly.
"""

import math

import numpy as np
from graph_builder import MOST_ELEMENTS, Graph, size_of
from single_op import MICROSOFT


def activation(g, x):
    plain = ["Relu", "Relu", "Sigmoid", "Tanh", "HardSwish", "Softplus", "Softsign", "Erf", "Abs", "Neg", "Elu", "Mish"]
    kind = g.pick(*plain, "Gelu", "Clip", "LeakyRelu", "HardSigmoid", "PRelu")
    if kind == "Clip":
        return g.add(kind, x, *(g.pick("", g.given(np.float32(bound))) for bound in (g.pick(0, -1), g.pick(0.5, 6))))
    if kind == "PRelu":
        return g.add(kind, x, g.parameter(g.broadcastable(g.shape(x))))
    attributes = {"Gelu": {"approximate": g.pick("none", "tanh")}, "LeakyRelu": {"alpha": g.pick(0.1, 2.0, -0.5)}}
    return g.add(kind, x, **attributes.get(kind, {}))


def spelled_activation(g, x):
    other = g.partner(x) if g.chance(0.07) else x
    kind = g.pick("erf", "tanh", "swish", "hard swish")
    if kind == "swish":
        return g.either_order("Mul", other, g.add("Sigmoid", g.pick(x, g.add("Mul", x, g.scalar(1.702)))))
    if kind == "hard swish":
        gate = g.add("Clip", g.add("Add", x, g.nearly(3)), g.given(np.float32(0)), g.given(np.float32(g.pick(6, 6, 5))))
        return g.add("Div", g.either_order("Mul", other, gate), g.nearly(6))
    if kind == "erf":
        curve = g.add("Erf", g.add("Div", x, g.nearly(math.sqrt(2))))
    else:
        cube = g.add("Pow", x, g.scalar(g.pick(3, 3, 3, 2))) if g.chance(0.5) else g.add("Mul", g.add("Mul", x, x), x)
        inner = g.either_order("Add", x, g.either_order("Mul", cube, g.nearly(0.044715)))
        curve = g.add("Tanh", g.either_order("Mul", inner, g.nearly(math.sqrt(2 / math.pi))))
    factors = [other, g.either_order("Add", curve, g.nearly(1)), g.nearly(0.5)]
    g.dice.shuffle(factors)
    return g.add("Mul", g.add("Mul", *factors[:2]), factors[2])


def arithmetic(g, x):
    op = g.pick("Add", "Add", "Add", "Sub", "Mul", "Mul", "Div", "Max", "Min", "Where", "Sum")
    shape = g.broadcastable(g.shape(x))
    if op == "Div":
        return g.add(op, x, g.given(np.abs(g.normal(shape)) + np.float32(0.5), fed=g.chance(0.3)))
    if op == "Where":
        return g.add(op, g.add("Greater", g.input(shape), g.scalar(0)), *g.dice.sample([x, g.partner(x)], 2))
    return g.add(op, x, g.partner(x), g.partner(x)) if op == "Sum" else g.either_order(op, x, g.partner(x))


def batch_norm(g, x):
    if len(g.shape(x)) < 2:
        return x
    channels = g.shape(x)[1:2]
    return g.add(
        "BatchNormalization", x, *(g.parameter(channels) for _ in range(3)), g.given(g.normal(channels) ** 2 + 0.5)
    )


def epilogue(g, x):
    for _ in range(g.pick(0, 1, 2, 3, 4)):
        x = g.pick(arithmetic, arithmetic, activation, spelled_activation, batch_norm)(g, x)
    return x


def product(g, x):
    x = g.with_rank(x, g.pick(1, 2, 2, 3, 3, 4))
    *outer, depth = g.shape(x)
    columns, scale = g.size(), max(depth, 1) ** -0.5
    if len(outer) == 1 and g.chance(0.5):
        flips = {"transA": g.pick(0, 0, 1), "transB": g.pick(0, 1)}
        rows, depth = g.shape(x)[:: 1 - 2 * flips["transA"]]
        w = g.parameter((depth, columns)[:: 1 - 2 * flips["transB"]], max(depth, 1) ** -0.5)
        c = [g.parameter(g.broadcastable((rows, columns)))] * g.pick(0, 1, 1)
        return epilogue(g, g.add("Gemm", x, w, *c, alpha=g.pick(1.0, 1.0, -0.5), beta=g.pick(1.0, 1.0, 2.0), **flips))
    if g.chance(0.15) and outer:
        return epilogue(g, g.add("MatMul", g.parameter((columns, outer[-1]), max(outer[-1], 1) ** -0.5), x))
    shape = g.pick((depth,), *[(depth, columns)] * 5, (*g.broadcastable(tuple(outer[:-1])), depth, columns))
    return epilogue(g, g.add("MatMul", x, g.parameter(shape, scale)))


def image_of(g, x, spatial):
    """`x` with channels and spatial axes, or a new image if that would not do."""
    x = g.with_rank(x, spatial + 2)
    if all(g.shape(x)[1:]) and g.shape(x)[1] <= 130 and g.chance(0.7):
        return x
    channels = g.pick(1, 3, 4, 8, 16, 17, 32, 48, 64)
    return g.input(
        (g.pick(1, 1, 2), channels, *(g.pick(1, 2, 5, 7, 14, 19) for _ in range(spatial - 1)), g.pick(3, 8, 13, 16))[
            : spatial + 2
        ]
    )


def window_of(g, x, dilates=True):
    kernel, usual = g.pick(1, 2, 3, 3, 3, 5), g.chance(0.5)
    window = {"kernel_shape": [], "strides": [], "dilations": [], "pads": []}
    ends = []
    for size in g.shape(x)[2:]:
        taps = kernel if usual else g.pick(1, 2, 3, 4, 7)
        dilation = g.pick(1, 1, 2) if dilates and not usual else 1
        before, after = (taps // 2 if usual else g.dice.randrange(taps) for _ in range(2))
        if (taps - 1) * dilation >= size + before + after or dilation > size:
            taps, dilation, before, after = 1, 1, 0, 0
        for key, value in zip(
            window, (taps, g.pick(1, 1, 1, 2) if usual else g.pick(1, 2, 3), dilation, before), strict=True
        ):
            window[key].append(value)
        ends.append(after)
    window["pads"] += ends
    return window


def convolution(g, x):
    x = image_of(g, x, g.pick(1, 2, 2, 2, 2, 3))
    rank, channels = len(g.shape(x)), g.shape(x)[1]
    if g.chance(0.15):
        pads = [g.pick(0, 1, 2) * (axis % rank > 1 or g.chance(0.05)) for axis in range(2 * rank)]
        x = g.add(
            "Pad", x, g.ints(*pads), g.given(np.float32(g.pick(0, 0, 1))), mode=g.pick("constant", "constant", "edge")
        )
        channels = g.shape(x)[1]
    groups = g.pick(1, 1, channels, *(count for count in (2, 4) if channels % count == 0))
    filters = groups * (g.pick(1, 1, 1, 2) if groups == channels else g.pick(1, 3, 8, 16, 17, 32))
    if channels % 4 == 0 and g.chance(0.15):
        groups, filters = channels // g.pick(2, 4), channels
    window = window_of(g, x)
    scale = (channels // groups * math.prod(window["kernel_shape"])) ** -0.5
    bias = [g.parameter((filters,))] * g.pick(0, 1, 1)
    if g.chance(0.15) and g.values[x].size < 3000:
        window["pads"] = [
            min(pad, (taps - 1) // 2) for pad, taps in zip(window["pads"], 2 * window["kernel_shape"], strict=True)
        ]
        w = g.parameter((channels, filters // groups, *window["kernel_shape"]), scale)
        return epilogue(g, g.add("ConvTranspose", x, w, *bias, group=groups, **window))
    w = g.parameter((filters, channels // groups, *window["kernel_shape"]), scale)
    return epilogue(g, g.add("Conv", x, w, *bias, group=groups, **window))


def wide_convolution(g, x):
    """One with enough channels and pixels for Winograd's method, in any of its geometries."""
    if len(g.shape(x)) < 3 or not 32 <= g.shape(x)[1] <= 130 or not 30 <= math.prod(g.shape(x)[2:]) <= 400:
        image = g.pick((90,), (131,), (7, 7), (9, 14), (13, 12), (16, 17), (3, 4, 12))
        x = g.input((g.pick(1, 1, 2), g.pick(47, 48, 64), *image))
    channels, rank, filters = g.shape(x)[1], len(g.shape(x)) - 2, g.pick(g.shape(x)[1], g.shape(x)[1], 50, 64)
    kernel, strides, dilations = [3] * rank, [1] * rank, [1] * rank
    if rank == 1 or g.chance(0.4):
        kernel[-1], strides[-1], dilations[-1] = g.pick((3, 1, 1), (5, 1, 1), (6, 1, 1), (3, 1, 2), (6, 2, 1))
    reach = [(taps - 1) * dilation for taps, dilation in zip(kernel, dilations, strict=True)]
    before = g.pick(reach, *[[each // 2 for each in reach]] * 2)
    pads = before + [each - pad for each, pad in zip(reach, before, strict=True)]
    w = g.given(g.normal((filters, channels, *kernel), (channels * math.prod(kernel)) ** -0.5))
    bias = [g.parameter((filters,))] * g.pick(0, 1, 1)
    y = epilogue(g, g.add("Conv", x, w, *bias, strides=strides, dilations=dilations, pads=pads))
    return g.either_order("Add", y, x) if g.shape(y) == g.shape(x) and g.chance(0.3) else y


def mobile_block(g, x):
    x = image_of(g, x, 2)
    narrow, wide, taps = g.shape(x)[1], g.pick(16, 24, 72), g.pick(3, 5)
    y = epilogue(g, g.add("Conv", x, g.parameter((wide, narrow, 1, 1), narrow**-0.5)))
    stride = g.pick(1, 1, 2)
    y = activation(
        g,
        g.add(
            "Conv",
            y,
            g.parameter((wide, 1, taps, taps), 1 / taps),
            group=wide,
            pads=[taps // 2] * 4,
            strides=[stride] * 2,
        ),
    )
    if g.chance(0.5):
        squeezed = g.add("Conv", g.add("GlobalAveragePool", y), g.parameter((wide, wide, 1, 1), wide**-0.5))
        y = g.either_order("Mul", y, g.add("HardSigmoid", squeezed))
    y = g.add("Conv", y, g.parameter((narrow, wide, 1, 1), wide**-0.5), g.parameter((narrow,)))
    return g.either_order("Add", y, x) if stride == 1 else y


def pooling(g, x):
    x = image_of(g, x, g.pick(1, 2, 2, 3))
    op = g.pick("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "Resize")
    if op.startswith("Global"):
        return g.add(op, x)
    if op == "Resize":
        factors = [1, 1, *(g.pick(1, 2, 1.5, 0.5) if size > 1 else 2 for size in g.shape(x)[2:])]
        transform = g.pick("half_pixel", "asymmetric", "align_corners")
        return g.add(
            op,
            x,
            "",
            g.given(np.array(factors, np.float32)),
            mode=g.pick("nearest", "linear"),
            coordinate_transformation_mode=transform,
        )
    counts = {"count_include_pad": g.pick(0, 1)} if op == "AveragePool" else {}
    return g.add(op, x, ceil_mode=g.pick(0, 0, 1), **window_of(g, x, dilates=False), **counts)


def spelled_norm(g, x):
    axes = [g.ints(g.pick(-1, -1, g.axis(x)))]
    axes.append(g.ints(g.axis(x)) if g.chance(0.1) else axes[0])
    centred = g.add("Sub", x, g.add("ReduceMean", x, axes[0])) if g.chance(0.6) else x
    squares = g.add("Pow", centred, g.given(np.float32(2))) if g.chance(0.5) else g.add("Mul", centred, centred)
    root = g.add("Sqrt", g.either_order("Add", g.add("ReduceMean", squares, axes[1]), g.scalar(0.05)))
    top = x if g.chance(0.07) else centred
    return g.add("Div", top, root) if g.chance(0.5) else g.either_order("Mul", top, g.add("Reciprocal", root))


def normalisation(g, x):
    x = g.with_rank(x, g.pick(2, 3, 3, 4))
    if not g.values[x].size:
        return x
    x = g.either_order("Add", x, g.partner(x)) if g.chance(0.5) else x
    shape, op = (
        g.shape(x),
        g.pick(
            "spelled",
            "spelled",
            "LayerNormalization",
            "RMSNormalization",
            "GroupNormalization",
            "InstanceNormalization",
        ),
    )
    if op == "spelled":
        return epilogue(g, g.either_order("Mul", spelled_norm(g, x), g.given(g.normal(g.broadcastable(shape)))))
    if op in ("GroupNormalization", "InstanceNormalization"):
        x = g.with_rank(x, max(len(shape), 3))
        channels = g.shape(x)[1]
        groups = {"num_groups": g.pick(*(n for n in (1, 2, 4, channels) if channels % n == 0))} if op[0] == "G" else {}
        return epilogue(g, g.add(op, x, g.parameter((channels,)), g.parameter((channels,)), epsilon=0.05, **groups))
    axis = g.pick(-1, -1, -2)
    operands = [g.parameter(g.broadcastable(shape) if g.chance(0.2) else shape[axis:]) for _ in range(2)]
    return epilogue(g, g.add(op, x, *operands[: 1 if op[0] == "R" else g.pick(1, 2)], axis=axis, epsilon=0.05))


def masked(g, scores):
    shape = g.broadcastable(g.shape(scores))
    keep, fill = g.numbers.random(shape) < 0.8, g.pick(-np.inf, np.finfo(np.float32).min, -5.0)
    kind, fed = g.pick("bias", "penalty", "keep", "drop", "scale"), g.chance(0.5)
    if kind == "bias":
        return g.either_order("Add", scores, g.parameter(shape))
    if kind == "penalty":
        return g.either_order(
            "Add", scores, g.given(np.where(keep, 0, max(fill, -5) if fill > -np.inf else fill).astype(np.float32), fed)
        )
    if kind == "scale":
        return (
            g.add("Div", scores, g.scalar(g.pick(2, 2, -2)))
            if np.isfinite(g.values[scores]).all() and size_of(g.values[scores]) < 99
            else scores
        )
    branches = [scores, g.scalar(fill)][:: 1 if kind == "keep" else -1]
    return g.add("Where", g.given(keep == (kind == "keep"), fed), *branches)


def attention(g, x):
    x = g.with_rank(x, 3)
    if g.shape(x)[0] > 4 or g.shape(x)[1] > 130 or not g.shape(x)[2]:
        x = g.input((g.pick(1, 2), g.size(), g.pick(8, 17, 32)))
    (batch, length, width), size = g.shape(x), g.pick(1, 4, 8, 16, 20, 64)
    key_heads, group = g.pick(1, 2, 3), g.pick(1, 1, 2)

    def heads(count, head_size):
        y = g.add("MatMul", x, g.parameter((width, count * head_size), width**-0.5 / max(size_of(g.values[x]) / 3, 1)))
        y = g.add("Add", y, g.parameter((count * head_size,), 0.3)) if g.chance(0.6) else y
        return g.add("Transpose", g.reshape(y, batch, length, count, head_size), perm=[0, 2, 1, 3])

    def shared(y):
        y = g.add("Concat", g.input((batch, key_heads, past, g.shape(y)[3])), y, axis=2) if past else y
        if group == 1 or (key_heads == 1 and g.chance(0.5)):
            return y
        y = g.add("Expand", g.add("Unsqueeze", y, g.ints(2)), g.ints(group, 1, 1))
        return g.reshape(y, batch, key_heads * group, *g.shape(y)[3:])

    past = g.pick(0, 0, 0, 1, 5, 40)
    q, k, v = (
        heads(key_heads * group, size),
        shared(heads(key_heads, size)),
        shared(heads(key_heads, g.pick(size, size, 5))),
    )
    q = g.add("Mul", q, g.scalar(size**-0.5)) if (early := g.chance(0.4)) else q
    scores = g.add("MatMul", q, g.add("Transpose", k, perm=[0, 1, 3, 2]))
    scores = scores if early else g.add("Div", scores, g.scalar(size**0.5))
    for _ in range(g.pick(0, 1, 1, 2)):
        scores = masked(g, scores)
    weights = g.add("Softmax", scores, axis=g.pick(-1, -1, 3, 3, 2))
    if g.chance(0.3):
        weights = g.add("Where", g.add("IsNaN", weights), g.scalar(g.pick(0, 0, 0.5)), weights)
    y = g.add("Transpose", g.add("MatMul", weights, v), perm=[0, 2, 1, 3])
    return g.reshape(y, batch, length, math.prod(g.shape(y)[2:]))


def reduction(g, x):
    x = g.with_rank(x, max(len(g.shape(x)), 1))
    op = g.pick(
        "Softmax", "LogSoftmax", "ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2", "ReduceLogSumExp"
    )
    if not op.startswith("Reduce"):
        return g.add(op, x, axis=g.axis(x))
    rank = len(g.shape(x))
    return g.add(op, x, g.ints(*g.dice.sample(range(rank), g.dice.randint(1, rank))), keepdims=g.pick(0, 1))


def movement(g, x):
    x = g.with_rank(x, g.pick(max(len(g.shape(x)), 1), 2, 3, 4, 5))
    shape, axis = g.shape(x), g.axis(x)
    op, size = (
        g.pick("Transpose", "Transpose", "Slice", "Concat", "Concat", "Split", "Expand", "Gather", "Pad", "Tile"),
        shape[axis],
    )
    if op == "Slice":
        step, ends = (
            g.pick(1, 1, 2, -1),
            (g.dice.randint(0, size // 2), g.dice.randint(size // 2 + (not g.allows_empty), size + 1)),
        )
        return g.add(
            op,
            x,
            g.ints(ends[step < 0]),
            g.ints(ends[1] if step > 0 else ends[0] - size - 1),
            g.ints(axis),
            g.ints(step),
        )
    if op == "Concat":
        parts = [
            name
            for name in g.floats()
            if len(g.shape(name)) == len(shape)
            and np.array_equal(*(np.delete(each, axis) for each in (g.shape(name), shape)))
        ]
        fresh = g.input(tuple(g.size(17) if i == axis % len(shape) else each for i, each in enumerate(shape)))
        parts = [x, *g.dice.choices([*parts, activation(g, fresh)], k=g.pick(1, 2))]
        return g.add(op, *g.dice.sample(parts, len(parts)), axis=axis)
    if op == "Split" and size > 1:
        first = g.dice.randint(1, size - 1)
        return g.pick(*g.add(op, x, g.ints(first, size - first), axis=axis, outputs=2))
    if op == "Expand":
        return g.add(op, x, g.ints(*(g.pick(1, 3) if each == 1 else 1 for each in shape)))
    if op == "Gather" and size:
        return g.add(
            op,
            x,
            g.given(g.numbers.integers(-size, size, g.pick((), (1,), (5,), (2, 3))), fed=g.chance(0.5)),
            axis=axis,
        )
    if op == "Pad" and size > 2 and g.values[x].size:
        return g.add(
            op, x, g.ints(g.pick(0, 1, 2), g.pick(0, 2)), "", g.ints(axis), mode=g.pick("constant", "reflect", "edge")
        )
    if op == "Tile":
        return g.add(op, x, g.ints(*(1 + (i == axis % len(shape)) for i in range(len(shape)))))
    return g.add("Transpose", x, perm=g.dice.sample(range(len(shape)), len(shape)))


def einsum(g, x):
    x = g.with_rank(x, g.pick(2, 3, 4))
    sizes = dict(zip("abcd", g.shape(x), strict=False)) | {"n": g.size(17)}
    left = "".join(sizes)[:-1]
    right = g.dice.sample([*g.dice.sample(left, g.pick(1, 2)), "n"], k=g.pick(2, 2, 1))
    output = [
        label
        for label in sizes
        if ((label in left) != (label in right) and label in [*left, *right]) or (label in left and g.chance(0.3))
    ]
    g.dice.shuffle(output)
    w = g.parameter([sizes[label] for label in right], 0.3)
    return epilogue(g, g.add("Einsum", x, w, equation=f"{left},{''.join(right)}->{''.join(output)}"))


def recurrence(g, x):
    x = g.with_rank(x, 3)
    if not g.values[x].size or g.shape(x)[0] > 20 or g.shape(x)[1] > 20:
        x = g.input((g.pick(1, 2, 9), g.pick(1, 2, 7), g.pick(1, 5, 32)))
    steps, batch, width = g.shape(x)
    (op, gates), direction = g.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4)), g.pick("forward", "reverse", "bidirectional")
    ways, hidden = 1 + (direction == "bidirectional"), g.pick(1, 5, 16, 33)
    weights = [g.parameter((ways, gates * hidden, depth), 0.5 * depth**-0.5) for depth in (width, hidden)]
    optional = [
        g.parameter((ways, 2 * gates * hidden)),
        g.given(g.numbers.integers(1, steps + 1, batch, np.int32), fed=True),
    ]
    optional += [g.parameter((ways, batch, hidden)) for _ in range(1 + (op == "LSTM"))]
    attributes = {"linear_before_reset": g.pick(0, 1)} if op == "GRU" else {}
    inputs = [x, *weights, *(name if g.chance(0.6) else "" for name in optional)]
    return g.pick(*g.add(op, *inputs, outputs=2, direction=direction, hidden_size=hidden, **attributes))


def quantised_weights(g, shape, axis):
    """Levels, scales and zero points, for the tensor or along an axis."""
    dtype, along = g.pick(np.int8, np.int8, np.uint8), g.pick((), (shape[axis],))
    middle, depth = 128 * (dtype == np.uint8), math.prod(shape) // shape[axis]
    levels = g.numbers.integers(middle - 128, middle + 128, shape).astype(dtype)
    zero = np.full(along, middle + g.pick(0, 0, 7), dtype)
    return [
        g.given(each)
        for each in (levels, np.asarray(g.numbers.uniform(0.5, 1, along) / 60 / depth**0.5, np.float32), zero)
    ]


def quantised(g, _):
    convolves, depth, columns = g.chance(0.4), g.pick(1, 3, 16, 33, 64), g.pick(1, 5, 16, 50)
    x = g.given(g.normal((1, depth, 6, 7) if convolves else (g.pick(1, 2), g.pick(1, 3, 20), depth)), fed=True)
    window = window_of(g, x) if convolves else {}
    w = quantised_weights(g, *(((columns, depth, *window["kernel_shape"]), 0) if convolves else ((depth, columns), 1)))
    if not convolves and g.chance(0.5):
        levels, scale, zero = g.add("DynamicQuantizeLinear", x, outputs=3)
        sums = g.add("Cast", g.add("MatMulInteger", levels, w[0], zero, w[2]), to=1)
        return epilogue(g, g.either_order("Mul", sums, g.add("Mul", scale, w[1])))
    if g.chance(0.7):
        parameters = [g.given(np.float32(0.023)), g.given(g.pick(np.uint8(120), np.uint8(0), np.int8(-5)))]
        x = g.add("DequantizeLinear", g.add("QuantizeLinear", x, *parameters), *parameters)
    real = g.add("DequantizeLinear", *w, axis=0 if convolves else 1)
    return epilogue(g, g.add("Conv" if convolves else "MatMul", x, real, **window))


def exact_parameters(g, scale):
    """With scales that are powers of 2 every runtime's arithmetic is exact, so even ties must round alike."""
    return [
        g.given(np.float32(scale)),
        g.given(g.pick(np.uint8(128), np.uint8(0), np.uint8(77), np.int8(0), np.int8(-5))),
    ]


def requantised(g, x):
    parameters = exact_parameters(g, g.pick(1 / 16, 1 / 32))
    levels = g.add("QuantizeLinear", x, *parameters)
    return g.add(
        "DequantizeLinear", levels, *(parameters if g.chance(0.9) else [g.given(np.float32(1 / 16)), parameters[1]])
    )


def exact_layer(g, x):
    channels, convolves = g.shape(x)[1], g.chance(0.7)
    groups = g.pick(1, 1, channels, 2 - channels % 2) if convolves else 1
    columns, window = groups * g.pick(1, 1, 2) if groups > 2 else g.pick(2, 8, 16, 50), window_of(g, x)
    shape, axis = (
        ((columns, channels // groups, *window["kernel_shape"]), 0) if convolves else ((g.shape(x)[-1], columns), 1)
    )
    levels, scale, zero = quantised_weights(g, shape, axis)
    exact = 2 ** np.round(np.log2(g.values[scale]))
    w = g.add("DequantizeLinear", levels, g.given(exact), zero, axis=axis)
    bias = g.add(
        "DequantizeLinear", g.given(g.numbers.integers(-999, 999, columns, np.int32)), g.given(exact / 16), axis=0
    )
    if not convolves:
        return g.either_order("Add", g.add("MatMul", x, w), bias)
    return g.add("Conv", x, w, g.pick(bias, bias, ""), group=groups, **window)


def quantised_network(g, _):
    x = requantised(g, g.given(g.normal((g.pick(1, 2), g.pick(1, 3, 16, 33), g.pick(1, 6), g.pick(3, 9))), fed=True))
    for _ in range(g.pick(1, 2, 3)):
        before, kind = x, g.pick("layer", "layer", "layer", "residual", "MaxPool", "Transpose", "Concat")
        if kind == "residual":
            x = requantised(g, exact_layer(g, x))
            x = g.either_order("Add", x, requantised(g, g.given(g.normal(g.shape(x)), fed=True)))
            x = g.add("Relu", x) if g.chance(0.5) else x
        elif kind == "layer":
            x = exact_layer(g, x)
            x = g.pick(x, requantised(g, x)) if g.chance(0.3) else x
            x = g.either_order("Add", x, before) if g.shape(x) == g.shape(before) and g.chance(0.7) else x
            x = g.add("Relu", x) if g.chance(0.5) else x
        elif kind == "Concat":
            x = g.add(kind, x, requantised(g, g.add("Neg", x)), axis=1)
        else:
            x = g.add(kind, x, **(window_of(g, x, dilates=False) if kind == "MaxPool" else {"perm": [0, 3, 1, 2]}))
        x = requantised(g, x)
    return x


def packed_product(g, x):
    x = g.with_rank(x, g.pick(2, 3))
    if not g.values[x].size:
        return x
    depth, columns, bits, block = g.shape(x)[-1], g.pick(1, 5, 16, 50, 130), g.pick(4, 4, 8), g.pick(16, 32, 128)
    blocks = -(-depth // block)
    levels, zero_points = (
        g.given(g.numbers.integers(0, 256, shape, np.uint8))
        for shape in ((columns, blocks, block * bits // 8), (columns, -(-blocks * bits // 8)))
    )
    scales = g.given(g.normal((columns, blocks), 2 ** (1 - bits) / depth**0.5))
    optional = [g.pick(zero_points, ""), "", g.pick(g.given(g.normal((columns,))), "")]
    layout = {"K": depth, "N": columns, "bits": bits, "block_size": block}
    return epilogue(g, g.add("MatMulNBits", x, levels, scales, *optional, domain=MICROSOFT, **layout))


MOTIFS = [product, convolution, normalisation, movement, movement, attention, epilogue] * 2
MOTIFS += [mobile_block, pooling, pooling, reduction, reduction, spelled_activation, einsum, recurrence]
MOTIFS += [packed_product]


def grown(g, x, motifs, most_nodes):
    while len(g.nodes) < 3 or (len(g.nodes) < most_nodes and g.chance(0.7)):
        if x is not None and g.floats() and g.chance(0.2):
            x = g.pick(*g.floats())
        while x is None or g.values[x].size > MOST_ELEMENTS:
            shape = [g.size(g.pick(5, 33, 130)) for _ in range(g.pick(1, 2, 3, 4))]
            x = g.input(shape) if math.prod(shape) <= MOST_ELEMENTS else None
        x = g.pick(*motifs)(g, x)
        if (size := size_of(g.values[x])) > 8:
            x = g.add("Mul", x, g.scalar(4 / size))
    return g


def random_graph(seed, quantises=True):
    return grown(Graph(seed), None, MOTIFS + [quantised, quantised_network] * quantises, 60)


def convolutional_graph(seed):
    """Its first node is a wide convolution, and all its inputs are ordinary."""
    g = Graph(seed)
    g.poison, g.allows_empty = None, False
    motifs = [wide_convolution, convolution, convolution, mobile_block, pooling, movement, epilogue]
    return grown(g, wide_convolution(g, g.given(np.float32(0))), motifs, 15)
