"""Tiny encoders for the tests of padding, spelled in the ways that exporters spell them."""

import numpy as np
from support import assert_close, make_model, node, open_session, run_ferrule, run_onnxruntime

B, S, HEADS, SIZE = 3, 6, 2, 4
WIDTH = HEADS * SIZE
LEAST = float(np.finfo(np.float32).min)
LENGTHS = [4, 6, 1]
LIVE = sum(LENGTHS)
MASK = (np.arange(S) < np.array(LENGTHS)[:, None]).astype(np.int64)
HOLES = np.array([[1, 0, 1, 0, 0, 1], [0, 0, 0, 1, 1, 1], [1, 1, 0, 0, 1, 0]])


class Net:
    """A graph under construction, whose inputs are `x` and `mask`. An operator is a method: `net.Add(a, b)`.

    An operand is a name, or an array or number that becomes a weight. Lists become int64 and floats become float32.
    """

    def __init__(self, opset=21, batch=B, fixed_shapes=True):
        self.opset, self.batch, self.nodes, self.weights = opset, batch, [], {}
        self.numbers, self.fixed_shapes = np.random.default_rng(0), fixed_shapes
        self.feed = {"x": self.normal(batch, S, WIDTH), "mask": MASK[:batch]}

    def __getattr__(self, op):
        def add(*inputs, outputs=1, **attributes):
            names = [f"{op}{len(self.nodes)}_{i}" for i in range(outputs)]
            self.nodes.append(node(op, list(map(self.name, inputs)), names, name=names[0], **attributes))
            return names[0] if outputs == 1 else names

        return add

    def name(self, operand):
        if isinstance(operand, str):
            return operand
        name = f"w{len(self.weights)}"
        self.weights[name] = np.asarray(operand, np.float32 if isinstance(operand, float) else None)
        return name

    def normal(self, *shape, scale=1.0):
        return (scale * self.numbers.standard_normal(shape)).astype(np.float32)

    def model(self, *outputs):
        free = {name: (array.dtype, ["batch", *array.shape[1:]]) for name, array in self.feed.items()}
        return make_model(self.nodes, self.feed if self.fixed_shapes else free, outputs, self.weights, self.opset)

    # ---- Parts ----

    def linear(self, x, outputs=WIDTH, inputs=WIDTH):
        return self.Add(self.MatMul(x, self.normal(inputs, outputs, scale=inputs**-0.5)), self.normal(outputs))

    def norm(self, x):
        return self.LayerNormalization(x, 1 + self.normal(WIDTH, scale=0.1), self.normal(WIDTH))

    def floats(self, *shape, mask="mask"):
        return self.Reshape(self.Cast(mask, to=1), list(shape))

    def flags(self, *shape, mask="mask"):
        return self.Reshape(self.Cast(mask, to=9), list(shape))

    def bias(self, fill=LEAST, mask="mask"):
        return self.Where(self.flags(self.batch, 1, 1, S, mask=mask), 0.0, fill)

    def heads(self, x, count=HEADS, order=(0, 2, 1, 3)):
        return self.Transpose(self.Reshape(x, [self.batch, -1, count, SIZE]), perm=order)

    def merge(self, y):
        return self.Reshape(self.Transpose(y, perm=[0, 2, 1, 3]), [self.batch, -1, WIDTH])

    def attend(self, q, k, v, adjust=None):
        """For operands that have been split into heads."""
        scores = self.Mul(self.MatMul(q, self.Transpose(k, perm=[0, 1, 3, 2])), SIZE**-0.5)
        return self.MatMul(self.Softmax(adjust(scores) if adjust else self.Add(scores, self.bias()), axis=-1), v)

    def attention(self, x, adjust=None):
        return self.merge(self.attend(*(self.heads(self.linear(x)) for _ in "qkv"), adjust))

    def layer(self, x, attention=None):
        x = self.norm(self.Add(x, self.linear((attention or Net.attention)(self, x))))
        return self.norm(self.Add(x, self.linear(self.Relu(self.linear(x, 16)), inputs=16)))

    def encoder(self, attention=None, x="x"):
        return self.layer(self.layer(x, attention), attention)

    def mean(self, x, mask="mask"):
        weights = self.floats(self.batch, S, 1, mask=mask)
        return self.Div(self.ReduceSum(self.Mul(x, weights), [1]), self.ReduceSum(weights, [1]))


class Run:
    """Runs a model on `cpu`, holds it against ONNX Runtime or `reference`, and notes what was skipped."""

    def __init__(self, net, *outputs, oracle="onnxruntime", tolerance=2e-5, **options):
        self.model, self.feed, self.oracle, self.tolerance = net.model(*outputs), net.feed, oracle, tolerance
        self.session = open_session(self.model, backends=["cpu"], **options)

    def expected(self, feed):
        if self.oracle == "onnxruntime":
            return run_onnxruntime(self.model, feed)
        return run_ferrule(self.model, feed, backends=["reference"])

    def live(self, **changes):
        """The number of live tokens in each region, after checking the answers."""
        feed = self.feed | changes
        assert_close(self.session.run(None, feed), self.expected(feed), self.tolerance)
        return self.live_unchecked(feed)

    def live_unchecked(self, feed):
        counts = []
        for step in self.session.trace(feed):
            if step["kind"] == "live tokens":
                counts.append(None)
            elif counts and step["kind"] == "attention" and counts[-1] is None:
                counts[-1] = step.get("live_tokens", feed["mask"].size)
        return counts

    def kinds(self):
        return [step["kind"] for step in self.session.trace(self.feed)]

    def findings(self, verdict):
        found = self.session.report()["skipping"]
        return [each for each in found if each["work"] == "padding" and each["verdict"] == verdict]

    def packed_share(self):
        """In percent."""
        return sum(int(each["text"].split("%")[0]) for each in self.findings("skipped"))
