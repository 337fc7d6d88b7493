"""Each family's attention is raised whole, as either of PyTorch's exporters spells it. The weights are random."""

import re

import numpy as np
import pytest
import torch
import transformers as hf
from comparison import OUR_OPTIONS, TOLERANCE, open_onnxruntime
from support import assert_close, random, run_cli

import ferrule

LAYERS, HEAD_SIZE, WINDOW = 2, 16, 6
SIZES = {"vocab_size": 97, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": LAYERS}
SIZES |= {"num_attention_heads": 4, "initializer_range": 0.15, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = {"num_key_value_heads": 2, "head_dim": HEAD_SIZE}
WINDOWED = GROUPED | {"sliding_window": WINDOW}
# The settings of each family, and an attribute that the first layer's node must have.
FAMILIES = {
    "llama": (GROUPED, "causal=1"),
    "qwen3": (GROUPED, "causal=1"),
    "mistral": (WINDOWED, f"window={WINDOW}"),
    "gemma2": (WINDOWED | {"attn_logit_softcapping": 2.0}, "softcap=2"),
    "gpt_oss": (WINDOWED | {"num_local_experts": 2, "num_experts_per_tok": 2}, f"window={WINDOW}"),
    "phi3": ({"num_key_value_heads": 2}, "causal=1"),
    "gpt_neox": ({}, "causal=1"),
    "gpt_neo": ({"attention_types": [[["local", "global"], 1]], "window_size": WINDOW}, f"window={WINDOW}"),
    "bloom": ({}, "causal=1"),
    "mpt": ({}, "causal=1"),
}
CASES = [pytest.param("llama", False, "sdpa", 20, marks=pytest.mark.small), ("mistral", True, "sdpa", 23)]
CASES += [(family, False, "eager", 20) for family in FAMILIES]
CASES += [("qwen3", True, "sdpa", 20), ("gemma2", True, "eager", 20), ("gpt_oss", True, "eager", 20)]
SLOTS = [f"{layer}.{kind}" for layer in range(LAYERS) for kind in ("key", "value")]
INPUTS = ["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{slot}" for slot in SLOTS)]


class Step(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask, positions, past):
        cache = hf.DynamicCache()
        for layer in range(LAYERS):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = self.model(input_ids=ids, attention_mask=mask, position_ids=positions, past_key_values=cache).logits
        return logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))


def arrays(heads, past, count):
    """The first row is padded on the left, as far as its first new token."""
    mask = np.ones((2, past + count), np.int64)
    mask[0, : min(past + 1, 7)] = 0
    ids = np.random.default_rng(past).integers(0, 97, (2, count))
    pasts = [random(2, heads, past, HEAD_SIZE, seed=seed) for seed in range(len(SLOTS))]
    return [ids, mask, np.tile(np.arange(past, past + count), (2, 1)), *pasts]


def export(family, dynamo, attention, opset, path):
    """Returns the number of key heads."""
    torch.manual_seed(0)
    settings = FAMILIES[family][0]
    options = {"attn_implementation": attention} | (
        {"experts_implementation": "batched_mm"} if family == "gpt_oss" else {}
    )
    model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(family, **SIZES, **settings), **options)
    heads = settings.get("num_key_value_heads", SIZES["num_attention_heads"])
    sample = [torch.from_numpy(each) for each in arrays(heads, 7, 3)]
    outputs = ["logits", *(f"present.{slot}" for slot in SLOTS)]
    free = torch.export.Dim.DYNAMIC
    if dynamo:
        dynamic = {"dynamic_shapes": (*[{0: free, 1: free}] * 3, [{0: free, 2: free}] * len(SLOTS))}
    else:
        dynamic = {"dynamic_axes": {name: {0: "batch", 2 if "." in name else 1: name} for name in INPUTS + outputs}}
    names = {"input_names": INPUTS, "output_names": outputs}
    torch.onnx.export(
        Step(model).eval(), (*sample[:3], sample[3:]), path, dynamo=dynamo, opset_version=opset, **names, **dynamic
    )
    return heads


@pytest.mark.filterwarnings("ignore")  # the exporters'
@pytest.mark.parametrize(("family", "dynamo", "attention", "opset"), CASES)
def test_every_layer_is_raised(family, dynamo, attention, opset, tmp_path):
    path = tmp_path / "model.onnx"
    heads = export(family, dynamo, attention, opset, path)
    nodes = re.findall(r"ferrule\.Attention\(.*", run_cli("explain", path, "--dump", "raise_attention").stdout)
    assert len(nodes) == LAYERS and all("causal=1" in each for each in nodes) and FAMILIES[family][1] in nodes[0]

    ours, theirs = ferrule.InferenceSession(path, **OUR_OPTIONS), open_onnxruntime(path, 1)
    for past, count in (0, 9), (5, 3), (9, 1), (70, 1):
        given = dict(zip(INPUTS, arrays(heads, past, count), strict=True))
        feed = {each.name: given[each.name] for each in theirs.get_inputs()}
        assert_close(ours.run(None, feed), theirs.run(None, feed), TOLERANCE)
    assert ours.stats()["compiles"] == 3  # one for each count, whatever the past
