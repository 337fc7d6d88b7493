"""Seeded graphs that end by reading a few positions, after nodes that keep those apart and nodes that nearly do."""

import numpy as np
import onnx
from graph_builder import Graph

END = np.iinfo(np.int64).max


class Rows(Graph):
    def __init__(self, seed):
        super().__init__(seed)
        self.allows_empty = False
        self.unread = set()
        x = self.source()
        for _ in range(self.dice.randint(1, 6)):
            x = self.pick(*self.LAYERS)(self, x) if self.values[x].size < 4000 else x
        for _ in range(self.pick(1, 1, 1, 2)):
            x = self.read(x)
            if not self.shape(x) or not self.values[x].size:
                break
            x = self.pick(Rows.unary, Rows.dense, lambda _, same: same)(self, x)

    def model(self):
        self.results = [name for name in self.results if name not in self.unread]
        return super().model()

    def dims(self, rank):
        """Equal sizes are common, since they are what lets a wrong axis fit."""
        common = self.pick(4, 6, 8)
        return [self.pick(1, 2, 3, 5, common, common, common) for _ in range(rank)]

    def source(self):
        shape = self.dims(self.pick(2, 3, 3, 3, 4))
        if self.chance(0.2):
            narrow = self.numbers.integers(-9, 9, [size if self.chance(0.7) else 1 for size in shape[:-1]])
            if self.chance(0.5):
                ids = self.add("Expand", self.given(narrow, fed=True), self.ints(*shape[:-1]))
            else:
                ids = self.given(np.broadcast_to(narrow, shape[:-1]).copy(), fed=self.chance(0.5))
            return self.add("Gather", self.given(self.normal((9, shape[-1]))), ids)
        return self.input(shape) if self.chance(0.8) else self.repeated(shape)

    def repeated(self, shape):
        """A value of this shape that is the same along some axes."""
        narrow = [size if self.chance(0.5) else 1 for size in shape]
        x = self.input(narrow)
        kind = self.pick("Expand", "Expand", "Tile", "constant", "nearly constant", "ConstantOfShape")
        if kind == "Expand":
            return self.add("Expand", x, self.ints(*shape))
        if kind == "Tile":
            return self.add("Tile", x, self.ints(*np.floor_divide(shape, narrow)))
        if kind == "ConstantOfShape":
            value = onnx.numpy_helper.from_array(np.float32([self.pick(0, 0.5)]))
            return self.either_order("Add", x, self.add("ConstantOfShape", self.ints(*shape), value=value))
        constant = np.full(np.floor_divide(shape, narrow), self.pick(0, 1, 2), np.float32)
        constant.flat[self.dice.randrange(constant.size)] += kind != "constant"
        return self.either_order(self.pick("Add", "Mul"), x, self.given(constant))

    # ---- Layers ----

    def unary(self, x):
        return self.add(self.pick("Tanh", "Relu", "Sigmoid", "Neg", "Gelu"), x)

    def binary(self, x):
        other = self.repeated(self.shape(x)) if self.chance(0.3) else self.partner(x)
        if self.chance(0.2):
            return self.add("Where", self.add("Greater", other, self.given(np.float32(0.1))), x, self.partner(x))
        return self.either_order(self.pick("Add", "Mul", "Sub"), x, other)

    def dense(self, x):
        shape, width = self.shape(x), self.pick(3, 4, 8, self.shape(x)[-1])
        weights = self.parameter((shape[-1], width), 0.4)
        if len(shape) == 2 and self.chance(0.5):
            term = self.parameter(self.pick((width,), (shape[0], width), (shape[0], 1)))
            flips = self.chance(0.3)
            return self.add("Gemm", self.add("Transpose", x) if flips else x, weights, term, transA=int(flips))
        y = self.add("MatMul", x, weights)
        return self.either_order("Add", y, self.given(self.normal(width))) if self.chance(0.5) else y

    def residual(self, x):
        y = self.dense(self.unary(self.dense(x)))
        return self.add("Add", y, x) if self.shape(y) == self.shape(x) else y

    def product(self, x):
        shape = self.shape(x)
        if len(shape) < 2:
            return x
        if self.chance(0.3):
            return self.add("MatMul", self.parameter((self.pick(2, shape[-2]), shape[-2]), 0.4), x)
        if shape[-1] == shape[-2] and self.chance(0.5):
            return self.add("Tanh", self.add("MatMul", x, x))
        return self.add("MatMul", x, self.input((*self.broadcastable(shape[:-2]), shape[-1], self.pick(2, 4))))

    def quantised(self, x):
        """Its input is on a grid, so that no rounding error decides a tie."""
        shape = self.shape(x)
        if len(shape) < 2:
            return x
        grid = self.given(self.numbers.integers(-20, 21, shape).astype(np.float32) * 0.37, fed=True)
        weights = self.given(self.numbers.integers(-9, 9, (shape[-1], shape[-1])).astype(np.int8))
        if self.chance(0.5):
            levels, scale, zero = self.add("DynamicQuantizeLinear", self.add("Abs", grid), outputs=3)
        else:
            scale, zero = self.given(np.float32(0.37)), self.given(np.uint8(30))
            levels = self.add("QuantizeLinear", grid, scale, zero)
            if len(shape) == 2 and self.chance(0.5):
                zero = self.given(self.numbers.integers(0, 40, shape[0]).astype(np.uint8))
        sums = self.add("Cast", self.add("MatMulInteger", levels, weights, zero), to=onnx.TensorProto.FLOAT)
        return self.add("Add", self.add("Mul", sums, self.add("Mul", scale, self.given(np.float32(0.01)))), x)

    def along(self, x):
        axis, op = self.axis(x), self.pick("Softmax", "LogSoftmax", "CumSum", "ReduceSum", "ReduceMean", "Pad", "Tile")
        rank = len(self.shape(x))
        if op == "CumSum":
            return self.add(op, x, self.given(np.int64(axis)))
        if op.startswith("Reduce"):
            return self.add(op, x, self.ints(axis), keepdims=int(rank < 3 or self.chance(0.5)))
        if op == "Pad":
            return self.add(op, x, self.ints(1, self.pick(1, -1)), "", self.ints(axis))
        if op == "Tile":
            return self.add(op, x, self.ints(*(1 + (i == axis % rank) for i in range(rank))))
        return self.add(op, x, axis=axis)

    def norm(self, x):
        shape, axis = self.shape(x), self.pick(-1, -1, self.axis(x))
        scale = self.given(self.normal(self.pick(shape[axis:], shape[axis:], shape)))
        return self.add(self.pick("LayerNormalization", "RMSNormalization"), x, scale, axis=axis, epsilon=0.1)

    def move(self, x):
        if self.chance(0.5):
            return self.with_rank(self.with_rank(x, self.pick(2, 3, 4)), self.pick(2, 3, 3, 4))
        return self.add("Transpose", x, perm=self.numbers.permutation(len(self.shape(x))).tolist())

    def concat(self, x):
        other = self.pick(self.unary, lambda same: same, lambda same: self.parameter(self.shape(same)))(x)
        return self.add("Concat", *self.pick((x, other), (other, x)), axis=self.axis(x))

    def rotate(self, x):
        axis = self.axis(x)
        half = self.shape(x)[axis] // 2
        if not half:
            return x
        if self.chance(0.5):
            low, high = self.add("Split", x, self.ints(half, self.shape(x)[axis] - half), axis=axis, outputs=2)
        else:
            low, high = (self.slice(x, {axis: ends}) for ends in [(0, half, 1), (half, END, 1)])
        return self.add("Concat", self.add("Neg", high), low, axis=axis)

    def convolve(self, x):
        x = self.with_rank(x, self.pick(3, 4))
        channels, spatial = self.shape(x)[1], len(self.shape(x)) - 2
        kernel = [self.pick(1, 1, 1, 3) for _ in range(spatial)]
        pads = [size // 2 + self.chance(0.1) for size in kernel] * 2
        strides = [self.pick(1, 1, 2, 3) for _ in kernel]
        if self.chance(0.1) and self.poison is None:
            return self.add("MaxPool", x, kernel_shape=[1] * spatial, strides=strides)
        weights = self.given(self.normal((self.pick(2, channels), channels, *kernel), 0.3))
        return self.add("Conv", x, weights, pads=pads, strides=strides)

    def attend(self, x):
        x = self.with_rank(x, 4)
        batch, heads, length, size = self.shape(x)
        q, k, v = (self.add("MatMul", x, self.given(self.normal((size, size), 0.3))) for _ in range(3))
        scores = (batch, heads, length, length)
        masks = [self.repeated(scores), self.parameter((length, length)), self.input((batch, 1, 1, length))]
        mask = self.pick(*masks, self.given(np.zeros((length, length), np.float32)), "")
        self.unread.update(masks)
        if self.chance(0.5) and self.poison is None:
            return self.add("Attention", q, k, v, mask, is_causal=int(self.chance(0.6)))
        weights = self.add("MatMul", q, self.add("Transpose", k, perm=[0, 1, 3, 2]))
        weights = self.add("Softmax", self.either_order("Add", weights, mask) if mask else weights)
        return self.add("MatMul", weights, v)

    LAYERS = (unary, binary, binary, dense, dense, dense, residual, product, quantised, along, norm, move, move)
    LAYERS += (concat, rotate, convolve, convolve, attend, attend)

    # ---- Readers ----

    def slice(self, x, cuts):
        starts, ends, steps = zip(*cuts.values(), strict=True)
        return self.add("Slice", x, self.ints(*starts), self.ints(*ends), self.ints(*cuts), self.ints(*steps))

    def indices(self, size, shape):
        dtype = self.pick(np.int64, np.int64, np.int32)
        return self.given(self.numbers.integers(-size, size, shape).astype(dtype), fed=self.chance(0.6))

    def read(self, x):
        """One reader or several, mostly along one axis."""
        axis = self.axis(x) % len(self.shape(x))
        readers = (Rows.sliced, Rows.sliced, Rows.gathered, Rows.gathered, Rows.split, Rows.elements, Rows.tuples)
        for _ in range(self.pick(1, 1, 1, 2, 3)):
            y = self.pick(*readers)(self, x, axis if self.chance(0.85) else self.axis(x) % len(self.shape(x)))
        return y

    def sliced(self, x, axis):
        cuts = [
            (0, 1, 1),
            (-1, END, 1),
            (-1, END, 1),
            (-2, END, 1),
            (0, END, 2),
            (1, END, 3),
            (-1, -END, -2),
            (1, 3, 1),
        ]
        axes = {axis, self.axis(x) % len(self.shape(x))} if self.chance(0.3) else {axis}
        return self.slice(x, {each: self.pick(*cuts) for each in axes})

    def gathered(self, x, axis):
        if axis and self.chance(0.3):
            dims = self.shape(x)
            x, axis = self.reshape(x, int(np.prod(dims[: axis + 1])), *dims[axis + 1 :]), 0
        indices = self.indices(self.shape(x)[axis], self.pick((), (), (1,), (2,), (3,), (2, 1)))
        if self.shape(x)[axis] > 1 and self.chance(0.15):  # where one row points to another
            first = self.add("IsNaN", self.add("ReduceSum", self.slice(x, {axis: (0, 1, 1)}), keepdims=0))
            indices = self.add("Cast", self.add("Not", first), to=onnx.TensorProto.INT64)
        return self.add("Gather", x, indices, axis=axis)

    def split(self, x, axis):
        size = self.shape(x)[axis]
        ends = sorted(self.dice.randint(0, size) for _ in range(3))
        parts = self.add("Split", x, self.ints(*np.diff([0, *ends, size])), axis=axis, outputs=4)
        kept = self.pick(*parts)
        self.unread.update(part for part in parts if part != kept and self.chance(0.8))
        return kept

    def elements(self, x, axis):
        dims = self.shape(x)
        shape = [*(self.pick(size, size, 1) for size in dims[:axis]), self.pick(1, 2), *dims[axis + 1 :]]
        narrow = [size if i <= axis or self.chance(0.15) else 1 for i, size in enumerate(shape)]
        indices = self.add("Expand", self.indices(dims[axis], narrow), self.ints(*shape))
        return self.add("GatherElements", x, indices, axis=axis)

    def tuples(self, x, axis):
        dims, batch = self.shape(x), self.dice.randint(0, axis)
        leading = (*dims[:batch], *self.pick((1,), (2,), (dims[0],)))
        indices = np.stack([self.numbers.integers(-size, size, leading) for size in dims[batch : axis + 1]], axis=-1)
        return self.add("GatherND", x, self.given(indices, fed=self.chance(0.7)), batch_dims=batch)
