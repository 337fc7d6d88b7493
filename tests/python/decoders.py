"""Tiny seeded language models, spelled as exporters spell them and built without PyTorch.

`decoder(form)` and `encoder_decoder(merged)` give a `Decoder`, whose `save` writes a folder as users have it and whose
`logits` asks ONNX Runtime, from scratch, what should follow some tokens.
"""

import functools
import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
from support import make_graph, make_model, node, open_onnxruntime

FORMS = ["genai", "plain", "plain_no_positions", "gpt2", "attention", "merged"]
LOWEST = float(np.finfo(np.float32).min)
END = np.iinfo(np.int64).max
BOOL, INT32, FLOAT = onnx.TensorProto.BOOL, onnx.TensorProto.INT32, onnx.TensorProto.FLOAT


@dataclass
class Sizes:
    layers: int = 2
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 16
    vocabulary: int = 97
    context: int = 512
    window: int = 0  # If not 0, a query sees this many keys, its own included.
    seed: int = 0

    @property
    def width(self):
        return self.heads * self.head_size


class Builder:
    """`b.Add(x, 1.0)` adds a node and gives its result's name. An operand that is not a name becomes a weight."""

    def __init__(self, sizes=None, prefix="", weights=None):
        self.sizes, self.prefix, self.nodes = sizes or Sizes(), prefix, []
        self.weights = {} if weights is None else weights

    def constant(self, value):
        array = np.asarray(value)
        name = f"constant{len(self.weights)}"
        self.weights[name] = array.astype(np.float32) if array.dtype == np.float64 else array
        return name

    def __getattr__(self, op):
        def add(*inputs, to_names=None, **attributes):
            name = f"{self.prefix}{op}{len(self.nodes)}"
            inputs = [each if isinstance(each, str) else self.constant(each) for each in inputs]
            outputs = [each or f"{name}_{i}" for i, each in enumerate(to_names or [name])]
            self.nodes.append(node(op, inputs, outputs, name=name, **attributes))
            return outputs[0] if len(outputs) == 1 else outputs

        return add

    def learned(self, name, *shape, scale=1.0):
        """The same name gives the same weight in every graph of a model."""
        numbers = np.random.default_rng([self.sizes.seed, *name.encode()])
        self.weights[name] = (scale * numbers.standard_normal(shape)).astype(np.float32)
        return name

    def dense(self, name, x, outputs, inputs=None):
        inputs = inputs or self.sizes.width
        return self.MatMul(x, self.learned(name, inputs, outputs, scale=inputs**-0.5))

    def size(self, x, axis):
        return self.Gather(self.Shape(x), axis, axis=0)

    def shape(self, *sizes):
        return self.Concat(*(self.Unsqueeze(each, [0]) if isinstance(each, str) else [each] for each in sizes), axis=0)

    def norm(self, x):
        mean = self.ReduceMean(self.Pow(x, 2.0), [-1])
        return self.Mul(np.ones(self.sizes.width), self.Mul(x, self.Div(1.0, self.Sqrt(self.Add(mean, 1e-5)))))

    def heads(self, name, x, count):
        size = self.sizes.head_size
        shape = self.shape(self.size(x, 0), self.size(x, 1), -1, size)
        return self.Transpose(self.Reshape(self.dense(name, x, count * size), shape), perm=[0, 2, 1, 3])

    def join_heads(self, y):
        return self.Reshape(self.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, -1])

    def finish_layer(self, name, x, attended):
        width = self.sizes.width
        x = self.Add(x, self.dense(f"{name}.out", attended, width))
        up = self.dense(f"{name}.up", self.norm(x), 2 * width)
        return self.Add(x, self.dense(f"{name}.down", self.Mul(up, self.Sigmoid(up)), width, 2 * width))

    def embed(self, ids):
        return self.Gather(self.learned("embedding", self.sizes.vocabulary, self.sizes.width), ids)

    def head(self, x):
        table = self.learned("head", self.sizes.width, self.sizes.vocabulary, scale=0.3)
        return self.MatMul(self.norm(x), table, to_names=[f"{self.prefix}logits"])

    def frequencies(self):
        return 100.0 ** -np.linspace(0, 1, self.sizes.head_size // 2, endpoint=False)

    def rotation_tables(self):
        angles = np.arange(self.sizes.context)[:, None] * self.frequencies()
        return np.cos(angles), np.sin(angles)

    def rotate(self, x, cos, sin):
        half = self.Unsqueeze(self.Div(self.size(x, 3), 2), [0])
        turned = self.Concat(self.Neg(self.Slice(x, half, [END], [3])), self.Slice(x, [0], half, [3]), axis=-1)
        return self.Add(self.Mul(x, cos), self.Mul(turned, sin))

    def repeat_heads(self, x, times):
        if times == 1:
            return x
        batch, heads, length, size = (self.size(x, axis) for axis in range(4))
        wide = self.Expand(self.Unsqueeze(x, [2]), self.shape(batch, heads, times, length, size))
        return self.Reshape(wide, self.shape(batch, self.Mul(heads, times), length, size))

    def causal_mask(self, past, count, padding=None):
        """True where a query may see a key, shaped [batch or 1, 1, count, past + count]."""
        total = self.Add(past, count)
        queries = self.Unsqueeze(self.Range(past, total, 1), [0, 1, 3])
        keys = self.Unsqueeze(self.Range(0, total, 1), [0, 1, 2])
        seen = self.LessOrEqual(keys, queries)
        if self.sizes.window:
            seen = self.And(seen, self.Greater(keys, self.Sub(queries, self.sizes.window)))
        return self.And(seen, self.padding_mask(padding)) if padding else seen

    def padding_mask(self, padding):
        return self.Unsqueeze(self.Cast(padding, to=BOOL), [1, 2])

    def additive(self, seen):
        return self.Where(seen, 0.0, LOWEST)

    def attend(self, q, k, v, bias=None):
        scores = self.Mul(self.MatMul(q, self.Transpose(k, perm=[0, 1, 3, 2])), self.sizes.head_size**-0.5)
        if bias:
            scores = self.Add(scores, self.Slice(bias, [0], self.shape(self.size(k, 2)), [3]))
        return self.MatMul(self.Softmax(scores, axis=-1), v)

    def remember(self, slot, new, with_past):
        """Makes `present.SLOT` from `past_key_values.SLOT` and the new keys or values."""
        present = [f"{self.prefix}present.{slot}"]
        if with_past:
            return self.Concat(f"past_key_values.{slot}", new, axis=-2, to_names=present)
        return self.Identity(new, to_names=present)


def _genai(b):
    s = b.sizes
    last = b.Cast(b.Sub(b.ReduceSum("attention_mask", [1], keepdims=0), [1]), to=INT32)
    total = b.Cast(b.size("attention_mask", 1), to=INT32)
    x, (cos, sin) = b.embed("input_ids"), map(b.constant, b.rotation_tables())
    for i in range(s.layers):
        packed = b.dense(f"{i}.qkv", b.norm(x), (s.heads + 2 * s.kv_heads) * s.head_size)
        y, _, _ = b.GroupQueryAttention(
            *(packed, "", "", f"past_key_values.{i}.key", f"past_key_values.{i}.value", last, total, cos, sin),
            to_names=["", f"present.{i}.key", f"present.{i}.value"],
            domain="com.microsoft",
            num_heads=s.heads,
            kv_num_heads=s.kv_heads,
            do_rotary=1,
            local_window_size=s.window or -1,
        )
        x = b.finish_layer(i, x, y)
    b.head(x)


def _llama(b, *, given_positions=True, with_past=True, one_node=False):
    s, x, count = b.sizes, b.embed("input_ids"), b.size("input_ids", 1)
    past = b.size("past_key_values.0.key", 2) if with_past else 0
    positions = "position_ids" if given_positions else b.Unsqueeze(b.Range(past, b.Add(past, count), 1), [0])
    angles = b.Mul(b.Unsqueeze(b.Cast(positions, to=FLOAT), [1, 3]), b.frequencies())
    angles = b.Concat(angles, angles, axis=-1)
    cos, sin, mask = b.Cos(angles), b.Sin(angles), b.additive(b.causal_mask(past, count, "attention_mask"))
    for i in range(s.layers):
        h = b.norm(x)
        q = b.rotate(b.heads(f"{i}.q", h, s.heads), cos, sin)
        k, v = b.rotate(b.heads(f"{i}.k", h, s.kv_heads), cos, sin), b.heads(f"{i}.v", h, s.kv_heads)
        if one_node:
            pasts = f"past_key_values.{i}.key", f"past_key_values.{i}.value"
            y, _, _ = b.Attention(q, k, v, mask, *pasts, to_names=["", f"present.{i}.key", f"present.{i}.value"])
        else:
            k, v = b.remember(f"{i}.key", k, with_past), b.remember(f"{i}.value", v, with_past)
            y = b.attend(q, b.repeat_heads(k, s.heads // s.kv_heads), b.repeat_heads(v, s.heads // s.kv_heads), mask)
        x = b.finish_layer(i, x, b.join_heads(y))
    b.head(x)


def _gpt2(b):
    """Learned positions, and a causal mask that each layer cuts from a stored triangle."""
    s = b.sizes
    x = b.Add(b.embed("input_ids"), b.Gather(b.learned("positions", s.context, s.width), "position_ids"))
    padding = b.Mul(b.Sub(1.0, b.Cast(b.Unsqueeze("attention_mask", [1, 2]), to=FLOAT)), LOWEST)
    triangle = b.constant(np.tri(s.context, dtype=bool)[None, None])
    for i in range(s.layers):
        h = b.LayerNormalization(x, np.ones(s.width), np.zeros(s.width))
        q, k, v = (b.heads(f"{i}.{part}", h, s.heads) for part in "qkv")
        k, v = b.remember(f"{i}.key", k, True), b.remember(f"{i}.value", v, True)
        scores = b.Div(b.MatMul(q, b.Transpose(k, perm=[0, 1, 3, 2])), b.Pow(b.Cast(b.size(v, -1), to=FLOAT), 0.5))
        total = b.size(k, -2)
        rows = b.Slice(triangle, b.shape(b.Sub(total, b.size(q, -2))), b.shape(total), [2])
        scores = b.Add(b.Where(b.Slice(rows, [0], b.shape(total), [3]), scores, LOWEST), padding)
        x = b.finish_layer(i, x, b.join_heads(b.MatMul(b.Softmax(scores, axis=-1), v)))
    b.head(x)


def _encoder(b):
    s = b.sizes
    places = b.Gather(b.learned("encoder.positions", s.context, s.width), b.Range(0, b.size("input_ids", 1), 1))
    x, mask = b.Add(b.embed("input_ids"), places), b.additive(b.padding_mask("attention_mask"))
    y = b.attend(*(b.heads(f"encoder.{part}", b.norm(x), s.heads) for part in "qkv"), mask)
    b.Identity(b.norm(b.finish_layer("encoder", x, b.join_heads(y))), to_names=["last_hidden_state"])


def _cross_decoder(b, with_past):
    """Without a past it makes the keys of the encoder's states, and with one it only reads them."""
    s, count = b.sizes, b.size("input_ids", 1)
    past = b.size("past_key_values.0.decoder.key", 2) if with_past else 0
    places = b.Gather(b.learned("positions", s.context, s.width), b.Range(past, b.Add(past, count), 1))
    x, mask = b.Add(b.embed("input_ids"), places), b.additive(b.causal_mask(past, count))
    padding = b.additive(b.padding_mask("encoder_attention_mask"))
    for i in range(s.layers):
        q, k, v = (b.heads(f"{i}.{part}", b.norm(x), s.heads) for part in "qkv")
        k, v = b.remember(f"{i}.decoder.key", k, with_past), b.remember(f"{i}.decoder.value", v, with_past)
        x = b.Add(x, b.join_heads(b.attend(q, k, v, mask)))
        slots = [f"{i}.encoder.key", f"{i}.encoder.value"]
        if with_past:
            k, v = (f"past_key_values.{slot}" for slot in slots)
        else:
            k, v = (b.remember(slot, b.heads(slot, "encoder_hidden_states", s.heads), False) for slot in slots)
        x = b.finish_layer(i, x, b.join_heads(b.attend(b.heads(f"{i}.cross", b.norm(x), s.heads), k, v, padding)))
    b.head(x)


def _caches(s, name, length, kinds=("",)):
    slots = [f"{i}.{kind}{part}" for i in range(s.layers) for kind in kinds for part in ("key", "value")]
    return {
        f"{name}.{slot}": (np.float32, ["batch", s.kv_heads, "source" if "encoder" in slot else length, s.head_size])
        for slot in slots
    }


def _model(s, write, inputs, outputs, opset=18):
    b = Builder(s)
    write(b)
    return make_model(b.nodes, inputs, outputs, b.weights, opset)


def _merged(s, write, inputs, outputs):
    """Both ways under one `If`. As in optimum's, the cached branch gives empty tensors for the encoder's keys."""
    weights, branches = {}, {}
    for branch, with_past in (("then_branch", True), ("else_branch", False)):
        b = Builder(s, f"{branch}/", weights)
        write(b, with_past=with_past)
        for name in outputs:
            if with_past and ".encoder." in name:
                empty = onnx.numpy_helper.from_array(np.zeros((0, s.heads, 1, s.head_size), np.float32))
                b.Constant(value=empty, to_names=[b.prefix + name])
        branches[branch] = make_graph(b.nodes, {}, {b.prefix + name: (np.float32, None) for name in outputs})
    choice = node("If", "use_cache_branch", list(outputs), name="optimum::if", **branches)
    return make_model([choice], inputs | {"use_cache_branch": (bool, [1])}, outputs, weights, 18)


_open = functools.lru_cache(4)(open_onnxruntime)


def _run(model, feed):
    """Opening a session costs far more than a run of a model this small."""
    return _open(model.SerializeToString()).run(None, feed)


@dataclass
class Decoder:
    sizes: Sizes
    model: onnx.ModelProto  # The graph that takes a past.
    files: dict = field(default_factory=dict)  # Each file of the folder: a model, or what a JSON file holds.

    def save(self, folder):
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in self.files.items():
            data = json.dumps(content).encode() if name.endswith(".json") else content.SerializeToString()
            (folder / name).write_bytes(data)
        return folder

    def feed(self, tokens, past=None, mask=None):
        """A decoder-only model's feed for one row of tokens or several. `past` is the last run's presents."""
        s, ids = self.sizes, np.atleast_2d(np.asarray(tokens, np.int64))
        past = past or [np.zeros((len(ids), s.kv_heads, 0, s.head_size), np.float32)] * (2 * s.layers)
        seen = past[0].shape[2]
        mask = np.ones((len(ids), seen + ids.shape[1]), np.int64) if mask is None else np.asarray(mask, np.int64)
        feed = {"input_ids": ids, "attention_mask": mask, "use_cache_branch": np.array([seen > 0])}
        feed["position_ids"] = np.maximum(mask.cumsum(1) - 1, 0)[:, seen:]
        feed.update(zip(_caches(s, "past_key_values", ""), past, strict=True))
        return {each.name: feed[each.name] for each in self.model.graph.input}

    def logits(self, tokens, source=None):
        """ONNX Runtime's logits for each of `tokens`. An encoder-decoder needs the encoder's tokens too."""
        if source is None:
            return _run(self.model, self.feed(tokens))[0][0]
        mask = np.ones((1, len(source)), np.int64)
        feed = {"input_ids": np.array([source]), "attention_mask": mask}
        (states,) = _run(self.files["encoder_model.onnx"], feed)
        feed = {"input_ids": np.array([tokens]), "encoder_attention_mask": mask, "encoder_hidden_states": states}
        return _run(self._without_past, feed)[0][0]

    @functools.cached_property
    def _without_past(self):
        return _first_step(self.sizes)

    def greedy(self, tokens, count, source=None):
        """The next `count` tokens, whether or not one of them ends the text."""
        tokens = list(tokens)
        for _ in range(count):
            tokens.append(int(self.logits(tokens, source)[-1].argmax()))
        return tokens[len(tokens) - count :]


def _config(s, **more):
    sizes = {"vocab_size": s.vocabulary, "max_position_embeddings": s.context, "num_hidden_layers": s.layers}
    sizes |= {"num_attention_heads": s.heads, "num_key_value_heads": s.kv_heads, "hidden_size": s.width}
    return sizes | {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0} | more


def _genai_config(s):
    inputs = {"input_ids": "input_ids", "attention_mask": "attention_mask"}
    inputs |= {f"past_{part}_names": f"past_key_values.%d.{part}" for part in ("key", "value")}
    outputs = {"logits": "logits"} | {f"present_{part}_names": f"present.%d.{part}" for part in ("key", "value")}
    graph = {"filename": "model.onnx", "inputs": inputs, "outputs": outputs, "head_size": s.head_size}
    graph |= {"hidden_size": s.width, "num_attention_heads": s.heads, "num_key_value_heads": s.kv_heads}
    graph |= {"num_hidden_layers": s.layers, "session_options": {"provider_options": []}}
    model = {"type": "llama", "context_length": s.context, "vocab_size": s.vocabulary, "decoder": graph}
    model |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    return {"model": model, "search": {"max_length": s.context, "past_present_share_buffer": True}}


def _logits(s):
    return {"logits": (np.float32, ["batch", "count", s.vocabulary])}


def decoder(form, **sizes):
    """A decoder-only model in one of FORMS. The keywords are those of `Sizes`."""
    s = Sizes(**sizes)
    if form == "gpt2":
        s.kv_heads = s.heads
    inputs = {"input_ids": (np.int64, ["batch", "count"]), "attention_mask": (np.int64, ["batch", "total"])}
    if form not in ("genai", "plain_no_positions"):
        inputs["position_ids"] = inputs["input_ids"]
    inputs |= _caches(s, "past_key_values", "past")
    outputs = _logits(s) | _caches(s, "present", "total")
    if form == "merged":
        model = _merged(s, _llama, inputs, outputs)
        return Decoder(s, model, {"decoder_model_merged.onnx": model, "config.json": _config(s)})
    write = {
        "genai": _genai,
        "plain": _llama,
        "plain_no_positions": lambda b: _llama(b, given_positions=False),
        "gpt2": _gpt2,
        "attention": lambda b: _llama(b, one_node=True),
    }[form]
    model = _model(s, write, inputs, outputs, 23 if form == "attention" else 18)
    config = {"genai_config.json": _genai_config(s)} if form == "genai" else {"config.json": _config(s)}
    return Decoder(s, model, {"model.onnx": model} | config)


BOTH = ("decoder.", "encoder.")
CROSS_INPUTS = {"encoder_attention_mask": (np.int64, ["batch", "source"]), "input_ids": (np.int64, ["batch", "count"])}


def _states(s):
    return np.float32, ["batch", "source", s.width]


def _first_step(s):
    inputs = CROSS_INPUTS | {"encoder_hidden_states": _states(s)}
    return _model(s, lambda b: _cross_decoder(b, False), inputs, _logits(s) | _caches(s, "present", "total", BOTH))


def encoder_decoder(merged, **sizes):
    """A model laid out as optimum lays out T5, with its two decoders apart or merged. Decoding starts from token 0."""
    s = Sizes(**sizes)
    s.kv_heads = s.heads
    source = dict.fromkeys(["input_ids", "attention_mask"], (np.int64, ["batch", "source"]))
    files = {"encoder_model.onnx": _model(s, _encoder, source, {"last_hidden_state": _states(s)})}
    files["config.json"] = _config(s, is_encoder_decoder=True, decoder_start_token_id=0)
    inputs = CROSS_INPUTS | _caches(s, "past_key_values", "past", BOTH)
    if merged:
        inputs["encoder_hidden_states"] = _states(s)
        model = _merged(s, _cross_decoder, inputs, _logits(s) | _caches(s, "present", "total", BOTH))
        return Decoder(s, model, files | {"decoder_model_merged.onnx": model})
    outputs = _logits(s) | _caches(s, "present", "total", ["decoder."])
    model = _model(s, lambda b: _cross_decoder(b, True), inputs, outputs)
    return Decoder(s, model, files | {"decoder_model.onnx": _first_step(s), "decoder_with_past_model.onnx": model})
