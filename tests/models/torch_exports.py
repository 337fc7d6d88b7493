"""Trained PyTorch models, and their export through either exporter."""

from dataclasses import dataclass

import numpy as np
import samples
import timm
import torch
import transformers as hf

TEXT_AXES = {0: "batch", 1: "sequence"}


@dataclass
class Recipe:
    model: torch.nn.Module
    call: object  # (model, *inputs) -> outputs
    feeds: list  # the last is traced, so none of its dynamic sizes may be 1
    dynamic: dict  # input -> axis -> name


class Wrapper(torch.nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.model, self.call = recipe.model, recipe.call

    def forward(self, *inputs):
        return self.call(self.model, *inputs)


def text_encoder(repository, model):
    def call(model, ids, mask):
        return model(input_ids=ids, attention_mask=mask).last_hidden_state

    names = ("input_ids", "attention_mask")
    batches = [samples.tokens(repository, texts) for texts in ([" ".join(samples.SENTENCES * 2)], samples.SENTENCES)]
    feeds = [{name: batch[name] for name in names} for batch in batches]
    return Recipe(model, call, feeds, dict.fromkeys(names, TEXT_AXES))


def text_decoder(model, call, ids, states):
    feeds = [{"input_ids": ids[:1], "states": states[:1]}, {"input_ids": ids[:, :5], "states": states}]
    return Recipe(model, call, feeds, {"input_ids": TEXT_AXES, "states": {0: "batch"}})


def classifier(model, call):
    feeds = [{"image": samples.photos(count, 224, 224)} for count in (1, 2)]
    return Recipe(model, call, feeds, {"image": {0: "batch"}})


def bert():
    repository = "google-bert/bert-base-uncased"
    return text_encoder(repository, hf.BertModel.from_pretrained(repository))


def t5_encoder():
    return text_encoder("google-t5/t5-small", hf.T5EncoderModel.from_pretrained("google-t5/t5-small"))


def t5_decoder():
    def call(model, ids, states):
        return model(decoder_input_ids=ids, encoder_outputs=(states,), use_cache=False).logits

    model = hf.T5ForConditionalGeneration.from_pretrained("google-t5/t5-small")
    ids = samples.tokens("google-t5/t5-small", samples.SENTENCES)["input_ids"]
    recipe = text_decoder(model, call, ids, model.encoder(torch.from_numpy(ids)).last_hidden_state.numpy())
    recipe.dynamic["states"][1] = "source"
    return recipe


def _whisper():
    audio = samples.speech()
    extractor = hf.WhisperFeatureExtractor.from_pretrained("openai/whisper-tiny")
    features = extractor([audio, audio[:20000]], sampling_rate=16000, return_tensors="np").input_features
    return hf.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny"), features


def whisper_encoder():
    model, features = _whisper()
    feeds = [{"features": features[:1]}, {"features": features}]
    return Recipe(model.model.encoder, lambda model, x: model(x).last_hidden_state, feeds, {"features": {0: "batch"}})


def whisper_decoder():
    def call(model, ids, states):
        mask = torch.ones_like(ids)  # without one it calls torch.diff, which TorchScript's exporter lacks
        return model.proj_out(model.model.decoder(ids, mask, states, use_cache=False).last_hidden_state)

    model, features = _whisper()
    ids = samples.tokens("openai/whisper-tiny", [" The quick brown fox jumps over the lazy dog."] * 2)["input_ids"]
    return text_decoder(model, call, ids, model.model.encoder(torch.from_numpy(features)).last_hidden_state.numpy())


def wav2vec2():
    audio = samples.speech()
    audio = (audio - audio.mean()) / audio.std()
    feeds = [{"audio": audio[None]}, {"audio": audio[:24000].reshape(2, -1)}]
    model = hf.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    return Recipe(model, lambda model, x: model(x).logits, feeds, {"audio": {0: "batch", 1: "samples"}})


def vit():
    model = hf.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return classifier(model, lambda model, x: model(x).logits)


def resnet18():
    return classifier(timm.create_model("resnet18.a1_in1k", pretrained=True), lambda model, x: model(x))


def detr():
    def call(model, image):
        result = model(image)
        return result.logits, result.pred_boxes

    feeds = [{"image": samples.photos(1, 480, 640)}, {"image": samples.photos(2, 224, 320)}]
    model = hf.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    return Recipe(model, call, feeds, {"image": {0: "batch", 2: "height", 3: "width"}})


def distilgpt2():
    """Takes any number of new tokens and the past keys and values, and gives the logits and the new past."""

    def call(model, ids, *past):
        cache = hf.DynamicCache()
        for keys, values in zip(past[::2], past[1::2], strict=True):
            cache.layers.append(hf.cache_utils.DynamicLayer())
            cache.layers[-1].keys, cache.layers[-1].values, cache.layers[-1].is_initialized = keys, values, True
        logits = model(input_ids=ids, past_key_values=cache, use_cache=True).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    model = hf.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    ids = hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2")(samples.SENTENCES[0], return_tensors="np").input_ids
    names = [f"past_{kind}_{layer}" for layer in range(6) for kind in ("key", "value")]
    past = call(model, torch.from_numpy(ids), *[torch.zeros(1, 12, 0, 64)] * 12)[1:]
    past = {name: tensor.numpy() for name, tensor in zip(names, past, strict=True)}
    feeds = [{"input_ids": ids[:, :count]} | past for count in (1, 3)]
    return Recipe(model, call, feeds, {"input_ids": {1: "sequence"}} | {name: {2: "past"} for name in names})


@torch.no_grad()
def export(name, exporter, path):
    """Writes the model, and returns its feeds."""
    recipe = globals()[name]()
    traced = recipe.feeds[-1]
    if exporter == "torchscript":
        options = {"dynamo": False, "opset_version": 17, "dynamic_axes": recipe.dynamic}
    else:
        axes = tuple(dict.fromkeys(recipe.dynamic[name], torch.export.Dim.DYNAMIC) for name in traced)
        options = {"dynamo": True, "dynamic_shapes": (axes,), "verbose": False}
    inputs = tuple(torch.from_numpy(np.ascontiguousarray(array)) for array in traced.values())
    torch.onnx.export(Wrapper(recipe).eval(), inputs, path, input_names=list(traced), **options)
    return recipe.feeds
