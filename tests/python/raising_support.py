"""One attention with a cache, for tests to spell in many ways, and a look at what it is raised to."""

import re
import tempfile

import numpy as np
import onnx
from decoders import Builder, Sizes
from support import assert_close, make_model, open_session, random, run_cli, run_onnxruntime

HEADS, KV_HEADS, SIZE = 4, 2, 8
ROLES = dict(enumerate(["q", "k", "v", "past_k", "past_v", "mask", "bias", "padding"])) | {13: "cos", 15: "sinks"}
CAUSAL = {"causal": 1, "padding": True}
MASKING = ["causal", "window", "lookahead", "padding", "mask", "bias"]
# float32 has only whole numbers near this fill, so the order in which a score gets it and a bias shows in the answer.
COARSE_FILL = -1e7


def in_quarters(array):
    """Such queries and keys have exact scores, which every runtime then rounds the same way beside a fill."""
    return np.round(array * 4) / 4


def raised(model):
    """For each raised attention of the model, the names of the inputs that it has, and its attributes."""
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, f"{folder}/model.onnx")
        text = run_cli("explain", f"{folder}/model.onnx", "--dump", "raise_attention").stdout
    found = []
    for inputs, attributes in re.findall(r"ferrule\.Attention\((.*)\)(.*)#", text):
        inputs = re.sub(r"\[.*?\]|\{.*?\}", "", inputs).split(", ")
        each = {ROLES[i]: True for i, name in enumerate(inputs) if i in ROLES and name != "_"}
        found.append(each | {key: float(value) for key, value in re.findall(r"(\w+)=(\S+)", attributes)})
    return found


def paddings(total):
    """A row each that is full, padded on the left, padded on the right, holed, and wholly masked."""
    keys = np.arange(total)
    return np.array([keys >= 0, keys >= total - 2, keys < total - 1, keys % 3 != 1, keys < 0], np.int64)


class Layer(Builder):
    """The parts of one attention with a cache. A test spells what it is about, and `finish` does the rest."""

    def __init__(self, kv_heads=KV_HEADS, dtype=np.float32):
        super().__init__(Sizes(heads=HEADS, kv_heads=kv_heads, head_size=SIZE))
        self.dtype = dtype
        self.count, self.past = self.size("q", 2), self.size("past_k", 2)
        self.total = self.Add(self.past, self.count)
        self.queries = self.Unsqueeze(self.Range(self.past, self.total, 1), [1])
        self.keys = self.Range(0, self.total, 1)
        self.new = {"q": "q", "k": "k", "v": "v"}

    def cached(self, part):
        joined = self.Concat(f"past_{part}", self.new[part], axis=2, to_names=[f"present_{part}"])
        return self.repeat_heads(joined, HEADS // self.sizes.kv_heads)

    def scores(self):
        return self.MatMul(self.new["q"], self.Transpose(self.cached("k"), perm=[0, 1, 3, 2]))

    def seen(self):
        return self.And(self.LessOrEqual(self.keys, self.queries), self.padding_mask("padding"))

    def filled(self, value, *sizes):
        return self.ConstantOfShape(self.shape(*sizes), value=onnx.numpy_helper.from_array(np.float32([value])))

    def finish(self, scores=None, weights=None, more_outputs=()):
        weights = weights or self.Softmax(scores, axis=-1)
        self.MatMul(weights, self.cached("v"), to_names=["y"])
        return self.model(more_outputs)

    def model(self, more_outputs=()):
        kv = (self.dtype, ["batch", self.sizes.kv_heads, None, SIZE])
        inputs = {"q": (self.dtype, ["batch", HEADS, "count", SIZE]), "padding": (np.int64, ["batch", "total"])}
        inputs |= dict.fromkeys(["k", "v", "past_k", "past_v"], kv)
        return make_model(self.nodes, inputs, ["y", "present_k", "present_v", *more_outputs], self.weights, 23)

    def feed(self, past, count):
        padding = paddings(past + count)
        lengths = {"k": count, "v": count, "past_k": past, "past_v": past}
        feed = {name: random(5, self.sizes.kv_heads, n, SIZE, seed=i) for i, (name, n) in enumerate(lengths.items())}
        feed["q"] = random(5, HEADS, count, SIZE)
        return {name: array.astype(self.dtype) for name, array in feed.items()} | {"padding": padding}

    def check(self, model, tolerance=1e-5, **changes):
        session = open_session(model, require_full=True)
        for past, count in (0, 5), (4, 3), (7, 1), (66, 2):
            feed = self.feed(past, count)
            feed |= {name: change(feed[name]) for name, change in changes.items()}
            assert_close(session.run(None, feed), run_onnxruntime(model, feed), tolerance)
        return session


def masking(attention):
    return {key: attention[key] for key in MASKING if key in attention}


def guarded(b, scores, value=0.0):
    weights = b.Softmax(scores, axis=-1)
    return b.Where(b.IsNaN(weights), value, weights)


def softmax(b, scores, axis=-1):
    return b.Softmax(scores, axis=axis)
