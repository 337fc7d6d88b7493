"""The dice, nodes and masks that random_encoders.py builds with. Its `Encoder` chooses the sizes and settings."""

import numpy as np
from support import node


class Parts:
    def pick(self, *choices):
        return self.dice.choice(choices)

    def chance(self, probability):
        return self.dice.random() < probability

    def misses(self):
        return self.chance(self.miss)

    def given(self, value, dtype=np.float32):
        name = f"w{len(self.weights)}"
        self.weights[name] = np.asarray(value, dtype)
        return name

    def ints(self, *values):
        return self.given(values, np.int64)

    def normal(self, *shape, scale=1.0):
        return self.given(scale * self.numbers.standard_normal(shape))

    def add(self, op, *inputs, **attributes):
        name = f"{op}{len(self.nodes)}"
        self.nodes.append(node(op, list(inputs), [name], name=name, **attributes))
        return name

    def reshape(self, x, *dims):
        return self.add("Reshape", x, self.ints(*dims), allowzero=int(0 in dims))

    def cut(self, x, axis, start, end, step=1):
        return self.add("Slice", x, *map(self.ints, (start, end, axis, step)))

    def linear(self, x, inputs, outputs):
        weights = self.normal(inputs, outputs, scale=inputs**-0.5)
        y = self.add("MatMul", x, self.through_float16(weights) if self.chance(0.05) else weights)
        return self.add("Add", y, self.normal(outputs, scale=0.3)) if self.chance(0.7) else y

    def through_float16(self, x):
        return self.add("Cast", self.add("Cast", x, to=10), to=1)

    def rounded(self, x, step, zero):
        if not self.is_quantised or self.chance(0.2):
            return x
        step, zeros = self.given(step), [self.given(zero + shift, np.uint8) for shift in (0, self.misses())]
        return self.add("DequantizeLinear", self.add("QuantizeLinear", x, step, zeros[0]), step, zeros[1])

    def norm(self, x):
        scale = self.given(1 + 0.1 * self.numbers.standard_normal(self.width))
        if self.misses():
            return self.add("LayerNormalization", x, self.given(np.ones((self.length, self.width))), axis=1)
        return self.add(self.pick("LayerNormalization", "LayerNormalization", "RMSNormalization"), x, scale)

    def residual(self, x, part):
        return self.add("Add", x, part(self.norm(x))) if self.norm_first else self.norm(self.add("Add", part(x), x))

    # ---- Masks ----

    def mask(self, *dims):
        """As floats."""
        mask, other = self.masks
        if self.misses():
            mask = self.pick(
                lambda: other,
                lambda: self.cut(mask, self.pick(0, 1), -1, -1000, -1),
                lambda: self.add("Sub", self.given(1, self.mask_type), mask),
                lambda: self.add("Transpose", mask),
            )()
        return self.reshape(self.add("Cast", mask, to=1), *dims)

    def allowed(self):
        """Flags that broadcast to the scores."""
        b, s = self.batch, self.length
        flags = self.add("Cast", self.mask(b, 1, s, 1) if self.misses() else self.mask(b, 1, 1, s), to=9)
        if self.chance(0.1):
            flags = self.add("And", flags, self.add("Cast", self.mask(b, 1, s, 1), to=9))
        distance = np.arange(s)[:, None] - np.arange(s)
        if self.is_causal:
            flags = self.add("And", flags, self.given(distance >= 0, bool))
        elif self.chance(0.3):
            flags = self.add("And", self.given(np.abs(distance) <= self.pick(2, s, s), bool), flags)
        if self.misses():
            flags = self.add("Or", flags, self.given(distance == self.pick(0, -1), bool))
        return self.add("Expand", flags, self.ints(b, 1, s, s)) if self.chance(0.3) else flags

    def additive_mask(self):
        if self.is_causal or self.fill == -np.inf or self.chance(0.5):
            return self.add("Where", self.allowed(), self.given(0), self.given(self.fill))
        masked = self.add("Sub", self.given(1), self.mask(self.batch, 1, 1, self.length))
        bias = self.add("Mul", masked, self.given(self.fill))
        return self.through_float16(bias) if self.chance(0.15) else bias

    def position_bias(self):
        bias = self.numbers.standard_normal((1, self.pick(1, self.heads), self.length, self.length))
        if self.misses():
            bias[..., -1] = self.pick(1e4, -np.inf, np.nan)  # the first cancels a fill
        return self.given(bias)

    def masked(self, scores):
        if self.chance(0.25):
            scores = self.add("Add", scores, self.position_bias())
        if self.misses():
            return scores
        if self.chance(0.3):
            scores = self.add("Where", self.allowed(), scores, self.given(self.fill))
        elif self.chance(0.2):
            scores = self.add("Add", scores, self.add("Add", self.position_bias(), self.additive_mask()))
        else:
            scores = self.add("Add", *self.dice.sample([scores, self.additive_mask()], 2))
        if self.misses():
            scores = self.pick(self.add("Tanh", scores), self.add("Mul", scores, self.given(self.pick(1e-4, 0, -1))))
        return scores
