"""Seeded encoders over padded batches, rich in near misses of the analyses that skip padding and unread rows.

Sizes often coincide, so that mistaking one axis for another changes values and not shapes.
"""

import contextlib
import random as python_random
import types

import numpy as np
from random_encoder_parts import Parts
from support import make_model

LEAST = float(np.finfo(np.float32).min)
VOCABULARY = 11


class Encoder(Parts):
    def __init__(self, seed):
        self.dice, self.numbers = python_random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.weights = [], {}
        self.heads, self.size = self.pick(1, 2, 2, 4), self.pick(4, 8)
        self.width = self.heads * self.size
        self.batch, self.length = self.pick(1, 2, 3, 4, 4), self.pick(4, 5, 8, 9, 19, self.width, self.size, 70)
        if self.chance(0.04):
            self.batch, self.length = self.pick((0, self.length), (self.batch, 1), (self.batch, 2))
        self.takes_ids, self.mask_type = self.chance(0.5), self.pick(np.int64, np.int64, np.float32)
        self.fill = self.pick(-np.inf, -np.inf, LEAST, LEAST, -1e9, -65504.0, -1e4, -1e4, self.pick(-3.0, -12.0, 0.0))
        self.is_causal, self.norm_first = self.chance(0.2), self.chance(0.3)
        self.miss = self.pick(0, 0, 0.04, 0.12)  # how often each part is a near miss
        self.is_quantised = self.length < 10 and self.chance(0.1)  # with more scores, some would round the other way
        self.keeps_ones = not self.miss  # attention leaves each key whose mask is 1
        self.masks = "mask", "other_mask"  # that of the tokens in hand, and another of its shape

        x = self.add("Gather", self.normal(VOCABULARY, self.width), "x") if self.takes_ids else "x"
        if self.chance(0.6):
            x = self.add("Add", x, self.normal(*self.pick((), (1,)), self.length, self.width))
        if self.chance(0.6):
            x = self.norm(x)
        self.extra_outputs = []
        tower = self.other_tower(x) if self.chance(0.2) else None
        for _ in range(self.pick(1, 2, 2, 3)):
            x = self.layer(x, tower)
        self.outputs = [self.head(x) for _ in range(self.pick(1, 1, 1, 2))] + self.extra_outputs

    # ---- Layers ----

    def split_heads(self, x):
        if self.misses():
            return self.reshape(x, self.batch, self.heads, self.length, self.size)
        x = self.add("Transpose", self.reshape(x, self.batch, self.length, self.heads, self.size), perm=[0, 2, 1, 3])
        return self.cut(x, self.pick(0, 2), -1, -1000, -1) if self.misses() else x

    def rotate(self, x):
        half = self.size // 2
        turned = self.add("Concat", self.add("Neg", self.cut(x, 3, half, 99)), self.cut(x, 3, 0, half), axis=-1)
        angles = np.tile(np.arange(self.length)[:, None] * 0.5 ** np.arange(half), 2)
        parts = self.add("Mul", x, self.given(np.cos(angles))), self.add("Mul", turned, self.given(np.sin(angles)))
        return self.add("Add", *parts)

    def relative_bias(self, x):
        """As DeBERTa has it: each token's product with an embedding of its distance to each other token."""
        b, h, s = self.batch, self.heads, self.length
        products = self.add("MatMul", x, self.normal(h, self.size, 5, scale=3e3 if self.misses() else 0.3))
        distances = self.given(np.clip(np.arange(s)[:, None] - np.arange(s), -2, 2) + 2, np.int64)
        return self.add("GatherElements", products, self.add("Expand", distances, self.ints(b, h, s, s)), axis=-1)

    def spelled_attention(self, q, k, v):
        scores = self.rounded(self.add("MatMul", q, self.add("Transpose", k, perm=[0, 1, 3, 2])), 0.11, 128)
        scores = self.add("Mul", scores, self.given(1e4 if self.misses() else self.size**-0.5))
        if self.chance(0.12):
            by_key = self.add("Transpose", self.relative_bias(k), perm=[0, 1, 3, 2])
            by_query = self.relative_bias(q)
            scores = self.add("Add", scores, self.pick(by_key, by_query, self.add("Add", by_query, by_key)))
        scores = self.masked(scores)
        weights = self.add(
            "Softmax", self.rounded(scores, 0.11, 128) if self.misses() else scores, axis=2 if self.misses() else -1
        )
        if self.chance(0.4):
            weights = self.add("Where", self.add("IsNaN", weights), self.given(0), weights)
        if self.misses():
            self.extra_outputs.append(weights)
        if self.misses():
            weights = self.add("Transpose", weights, perm=[0, 1, 3, 2])
        if self.misses():
            weights = self.add("Where", self.allowed(), weights, self.given(self.pick(0, 0, 0.1)))
        if self.chance(0.08):
            weights = self.add("Mul", weights, self.mask(self.batch, 1, *self.pick((1, self.length), (self.length, 1))))
        return self.add("MatMul", self.rounded(weights, 1 / 251, self.pick(0, 0, 9)), v)

    def fused_attention(self, x):
        """ONNX Runtime's operator, with each form of its mask."""
        b, s, w, add = self.batch, self.length, self.width, self.add
        flags = add("Cast", add("Cast", self.mask(b, s), to=9), to=6)
        ends = add("ReduceSum", flags, self.ints(1), keepdims=0)
        index = self.pick(
            lambda: flags,
            lambda: ends,
            lambda: add("Concat", ends, add("Div", ends, self.given(3, np.int32)), axis=0),
            lambda: add("Expand", self.reshape(flags, b, 1, s), self.ints(b, s, s)),
        )()
        self.keeps_ones &= index == flags
        inputs = [x, self.normal(w, 3 * w, scale=w**-0.5), self.normal(3 * w), index]
        if self.chance(0.3):
            inputs += ["", self.position_bias()]
        attributes = {"unidirectional": int(self.is_causal), "mask_filter_value": max(self.fill, LEAST)}
        return add("Attention", *inputs, domain="com.microsoft", num_heads=self.heads, **attributes)

    def attention(self, x):
        w = self.width
        if self.chance(0.1):
            return self.linear(self.fused_attention(x), w, w)
        if self.chance(0.25):
            fused = self.linear(x, w, 3 * w)
            parts = [self.cut(fused, -1, i * w, (i + 1) * w) for i in range(3)]
        else:
            parts = [self.linear(x, w, w) for _ in range(3)]
        if self.chance(0.1):
            padding = self.add("Cast", self.mask(self.batch, self.length), to=6)
            attributes = {"num_heads": self.heads, "mask_filter_value": max(self.fill, LEAST)}
            y = self.add("MultiHeadAttention", *parts, "", padding, domain="com.microsoft", **attributes)
            return self.linear(y, w, w)
        q, k, v = map(self.split_heads, parts)
        if self.chance(0.2):
            q, k = self.rotate(q), self.rotate(k)
        if self.chance(0.15):
            mask = self.pick(self.allowed, self.additive_mask)()
            y = self.add("Attention", q, k, v, self.add("Expand", mask, self.ints(self.length, self.length)))
        else:
            y = self.spelled_attention(q, k, v)
        y = y if self.misses() else self.add("Transpose", y, perm=[0, 2, 1, 3])
        return self.linear(self.reshape(y, self.batch, self.length, w), w, w)

    def cross_attention(self, x, tower):
        b, w, q = self.batch, self.width, self.split_heads(self.linear(x, self.width, self.width))
        with self.tokens_of(tower):
            k, v = (self.split_heads(self.linear(tower.tokens, w, w)) for _ in "kv")
            flags = self.add("Cast", self.mask(b, 1, 1, self.length), to=9)
        scores = self.add("MatMul", q, self.add("Transpose", k, perm=[0, 1, 3, 2]))
        scores = self.add("Add", scores, self.add("Where", flags, self.given(0), self.given(self.fill)))
        y = self.add("Transpose", self.add("MatMul", self.add("Softmax", scores), v), perm=[0, 2, 1, 3])
        return self.linear(self.reshape(y, b, self.length, w), w, w)

    def feed_forward(self, x):
        is_flat = self.chance(0.25)
        x = self.reshape(x, -1, self.width) if is_flat else x
        hidden = self.add(self.pick("Gelu", "Relu", "Tanh"), self.linear(x, self.width, 24))
        if self.chance(0.3):
            hidden = self.add("Mul", hidden, self.linear(x, self.width, 24))
        y = self.linear(hidden, 24, self.width)
        return self.reshape(y, self.batch, self.length, self.width) if is_flat else y

    def between(self, x):
        """Now and then something that mixes tokens, or that makes a NaN of a masked one."""
        b, s, w, add = self.batch, self.length, self.width, self.add
        if self.chance(0.08):
            x = add("Mul", x, self.mask(b, s, 1))
        if not self.chance(2 * self.miss):
            return x

        def across(work):
            return add("Transpose", work(add("Transpose", x, perm=[0, 2, 1])), perm=[0, 2, 1])

        def zeroed():
            return add("Mul", x, self.mask(b, s, 1))

        return self.pick(
            lambda: across(lambda t: add("Conv", t, self.normal(w, 1, 3), group=w, pads=[1, 1])),
            lambda: across(lambda t: add("Conv", t, self.normal(w, w, 1, scale=w**-0.5))),
            lambda: across(lambda t: self.linear(t, s, s)),
            lambda: add("Sub", x, add("ReduceMean", x, self.ints(self.pick(0, 1, 2)))),
            lambda: add("Div", x, add("ReduceMax", add("Abs", x))),
            lambda: add("CumSum", add("Mul", x, self.given(0.3)), self.given(1, np.int64), reverse=self.pick(0, 1)),
            lambda: add("Concat", self.cut(x, 1, 1, s), self.cut(x, 1, 0, 1), axis=1),
            lambda: add("Softmax", x, axis=self.pick(0, 1, 2)),
            lambda: self.reshape(add("Transpose", x, perm=self.pick([1, 0, 2], [0, 2, 1])), b, s, w),
            lambda: add("Add", x, self.cut(x, 1, -1, s)),
            lambda: add("Div", zeroed(), add("ReduceL2", zeroed(), self.ints(-1))),
            lambda: add("Div", x, self.mask(b, s, 1)),
            lambda: add("Add", x, add("Log", self.mask(b, s, 1))),
            lambda: add("Mul", x, add("Sqrt", add("Sub", self.mask(b, s, 1), self.given(0.5)))),
            lambda: add("LayerNormalization", zeroed(), self.given(np.ones(w)), epsilon=0.0),
            lambda: add("Where", add("Cast", self.mask(b, s, 1), to=9), x, self.given(self.pick(0, np.nan, np.inf))),
        )()

    def layer(self, x, tower=None):
        x = self.between(self.residual(x, self.attention))
        if tower and self.chance(0.6):
            x = self.residual(x, lambda x: self.cross_attention(x, tower))
        elif tower and tower.length == self.length and self.chance(0.3):
            x = self.add("Add", x, tower.tokens)
        return self.between(self.residual(x, self.feed_forward))

    # ---- A second tower ----

    @contextlib.contextmanager
    def tokens_of(self, tower):
        own, (self.length, self.masks) = (self.length, self.masks), (tower.length, tower.masks)
        yield
        self.length, self.masks = own

    def other_tower(self, x):
        """Encodes the same embeddings, or some made from them, under the other mask."""
        if self.chance(0.5):
            x = self.cut(x, 1, -1, -1000, -1)
        else:
            self.keeps_ones = False  # attention to this tower looks like self attention under the other mask
        length = self.pick(self.length, self.length, min(3, self.length))
        x, *masks = (self.cut(each, 1, 0, length) if length < self.length else each for each in (x, *self.masks[::-1]))
        tower = types.SimpleNamespace(length=length, masks=masks)
        with self.tokens_of(tower):
            tower.tokens = self.layer(x)
            if self.chance(0.5):
                self.extra_outputs.append(self.mean(tower.tokens))
        return tower

    # ---- Heads ----

    def mean(self, x):
        weights = self.mask(self.batch, self.length, 1)
        if self.chance(0.5):
            weights = self.add("Expand", weights, self.add("Shape", x))
        if self.misses():
            weights = self.add("Add", weights, self.given(0.1))
        total = self.add("ReduceSum", self.add("Mul", x, weights), self.ints(1), keepdims=0)
        count = self.add("ReduceSum", weights, self.ints(1), keepdims=0)
        return self.add("Div", total, self.add("Clip", count, self.given(1e-9 if self.mask_type is np.int64 else 0.1)))

    def last_token(self, x):
        live = self.add("Cast", self.add("Cast", self.mask(self.batch, self.length), to=9), to=7)
        last = self.add(
            "Sub", self.add("ReduceSum", live, self.ints(1)), self.ints(min(self.pick(1, 1, 2), self.length))
        )
        if self.chance(0.5):
            return self.add("GatherND", x, last, batch_dims=1)
        positions = self.add("Expand", self.reshape(last, self.batch, 1, 1), self.ints(1, 1, self.width))
        return self.add("GatherElements", x, positions, axis=1)

    def head(self, x):
        b, s, add = self.batch, self.length, self.add
        if self.chance(0.3):
            x = self.linear(x, self.width, self.width)
        pooled = self.pick(
            *[lambda: add("Gather", x, self.given(0, np.int64), axis=1), lambda: self.mean(x)] * 3,
            lambda: add("Gather", x, self.ints(*self.dice.choices(range(-s, s), k=self.pick(1, 3))), axis=1),
            lambda: self.cut(x, 1, *self.pick((0, 1), (-1, s), (0, s, 3), (-1, -s, -2))),
            lambda: self.cut(x, 0, -1, b),
            lambda: add("MatMul", self.mask(b, 1, s), x),
            lambda: add(
                "ReduceMax", add("Where", add("Cast", self.mask(b, s, 1), to=9), x, self.given(-9)), self.ints(1)
            ),
            lambda: self.last_token(x),
            lambda: add("Mul", x, self.mask(b, s, 1)),
            lambda: self.pick(add("Neg", x), add("ReduceMean", x, self.ints(1))),
        )()
        return add("Tanh", self.linear(pooled, self.width, 3)) if self.chance(0.5) else pooled

    # ---- The model and its feeds ----

    def model(self, fixed_shapes=False):
        shape = (self.batch, self.length) if fixed_shapes or self.chance(0.5) else ("batch", "length")
        inputs = {"x": (np.int64, shape) if self.takes_ids else (np.float32, (*shape, self.width))}
        inputs |= dict.fromkeys(("mask", "other_mask"), (self.mask_type, shape))
        return make_model(self.nodes, inputs, self.outputs, self.weights, 23)

    def random_mask(self):
        lengths = self.numbers.integers(1, self.length + 1, (self.batch, 1))
        mask = (np.arange(self.length) < lengths).astype(self.mask_type)
        kind = self.pick("right", "right", "left", "holes", "full", "an empty row", "other values")
        if kind == "left" or not self.batch:
            return mask[:, ::-1].copy()
        if kind == "holes":
            return self.numbers.permuted(mask, axis=1)
        if kind == "an empty row":
            mask[self.dice.randrange(self.batch)] = 0
        if kind == "other values":
            mask.flat[self.numbers.integers(mask.size, size=2)] = self.pick(2, -1, 0.5, 0.9999)
        return np.ones_like(mask) if kind == "full" else mask

    def feed(self):
        mask = self.random_mask()
        if self.takes_ids:
            x = self.numbers.integers(VOCABULARY, size=mask.shape)
        else:
            x = self.numbers.standard_normal((*mask.shape, self.width), np.float32)
            masked = np.argwhere(mask == 0)
            if len(masked) and self.chance(0.3):
                x[*self.pick(*masked), self.dice.randrange(self.width)] = self.pick(np.nan, np.inf, 3e4, 1e12)
        return {"x": x, "mask": mask, "other_mask": self.random_mask()}
