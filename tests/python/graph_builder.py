"""A seeded graph under construction. Each node is evaluated as it is added, which gives its shape and its values."""

import random as python_random

import numpy as np
from single_op import single_model
from support import make_model, node, run_ferrule

OPSET = 23
SIZES = [1, 1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 32, 33, 48, 50, 64, 67, 130]
MOST_ELEMENTS = 40_000


class Graph:
    def __init__(self, seed):
        self.dice, self.numbers = python_random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.feed, self.weights, self.values, self.results = [], {}, {}, {}, []
        self.poison = self.pick(*[None] * 10, np.nan, np.inf)
        self.allows_empty = self.chance(0.08)
        self.data, self.evaluators = [], []  # the names that `input` gave, and a function for each node

    def pick(self, *choices):
        return self.dice.choice(choices)

    def chance(self, probability):
        return self.dice.random() < probability

    def size(self, most=130):
        return 0 if self.allows_empty and self.chance(0.15) else self.pick(*(size for size in SIZES if size <= most))

    def shape(self, name):
        return self.values[name].shape

    def normal(self, shape, scale=1.0):
        return np.asarray(scale * self.numbers.standard_normal(shape), np.float32)

    def given(self, array, fed=False):
        name = f"{'x' if fed else 'w'}{len(self.values)}"
        self.values[name] = (self.feed if fed else self.weights)[name] = np.asarray(array)
        return name

    def ints(self, *values):
        return self.given(np.array(values, np.int64))

    def scalar(self, value):
        return self.given(np.full(self.pick((), (), (), (1,), (1, 1)), value, np.float32))

    def nearly(self, value):
        """The constant that a pattern needs, or now and then one that must keep it from matching."""
        return self.scalar(value * (self.pick(0.99, 1.5) if self.chance(0.07) else 1))

    def input(self, shape):
        array = self.normal(shape)
        if self.poison is not None and array.size and self.chance(0.5):
            array.flat[self.dice.randrange(array.size)] = self.poison * self.pick(1, -1)
        self.data.append(self.given(array, fed=True))
        return self.data[-1]

    def parameter(self, shape, scale=1.0):
        """A weight, or now and then an input."""
        return self.given(self.normal(shape, scale), fed=self.chance(0.15))

    def broadcastable(self, shape):
        kind = self.pick("same", "one axis", "one axis", "last", "some", "single")
        axis = self.dice.randrange(len(shape)) if shape else 0
        kept = {"same": range(len(shape)), "one axis": [axis], "last": [len(shape) - 1], "single": []}
        kept["some"] = [i for i in range(len(shape)) if self.chance(0.5)]
        dims = [size if i in kept[kind] else 1 for i, size in enumerate(shape)]
        while dims and dims[0] == 1 and self.chance(0.7):
            del dims[0]
        return tuple(dims)

    def partner(self, x):
        """Something to combine with `x`: an earlier value of its shape, or a new one that broadcasts."""
        alike = [name for name in self.floats() if self.shape(name) == self.shape(x)]
        if alike and self.chance(0.4):
            return self.pick(*alike)
        shape = self.broadcastable(self.shape(x))
        return self.input(shape) if self.chance(0.25) else self.given(self.normal(shape))

    def floats(self):
        """Earlier results that are fit to build on."""
        return [
            name for name in self.results if self.values[name].dtype == np.float32 and size_of(self.values[name]) < 30
        ]

    def add(self, op, *inputs, outputs=1, **attributes):
        def evaluate(values):
            arrays = [values[name] if name else None for name in inputs]
            return run_ferrule(
                *single_model(op, arrays, outputs=outputs, opset=OPSET, **attributes), backends=["reference"]
            )

        self.evaluators.append(evaluate)
        names = [f"{op}{len(self.values) + i}" for i in range(outputs)]
        self.values.update(zip(names, evaluate(self.values), strict=True))
        self.results += names
        self.nodes.append(node(op, list(inputs), names, name=names[0], **attributes))
        return names[0] if outputs == 1 else names

    def evaluated(self, disturb=lambda op, array: array):
        """Every value, computed again from the feed. Each input and each result goes through `disturb`."""
        values = self.weights | {name: disturb("", array) for name, array in self.feed.items()}
        for each, evaluate in zip(self.nodes, self.evaluators, strict=True):
            values.update(zip(each.output, [disturb(each.op_type, array) for array in evaluate(values)], strict=True))
        return values

    def either_order(self, op, a, b):
        return self.add(op, a, b) if self.chance(0.6) else self.add(op, b, a)

    def reshape(self, x, *dims):
        return x if dims == self.shape(x) else self.add("Reshape", x, self.ints(*dims), allowzero=1)

    def with_rank(self, x, rank):
        dims = list(self.shape(x))
        while len(dims) > rank:
            at = self.dice.randrange(len(dims) - 1)
            dims[at : at + 2] = [dims[at] * dims[at + 1]]
        while len(dims) < rank:
            at = self.dice.randrange(len(dims)) if dims else 0
            size = dims[at] if dims else 1
            factor = self.pick(*(f for f in range(1, 9) if size % f == 0))
            dims[at : at + 1] = [factor, size // factor] if dims else [1]
        return self.reshape(x, *dims)

    def axis(self, x):
        rank = len(self.shape(x))
        return self.dice.randrange(-rank, rank)

    def model(self):
        read = {name for each in self.nodes for name in each.input}
        outputs = [name for name in self.results if name not in read or self.chance(0.06)]
        declared = {name: array if self.chance(0.5) else (array.dtype, None) for name, array in self.feed.items()}
        return make_model(self.nodes, declared, outputs, self.weights, OPSET)


def size_of(array):
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))
