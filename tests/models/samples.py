"""Inputs like those that the models were trained on: text, photographs and speech."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw
from scipy.signal import resample_poly
from sklearn.datasets import load_sample_image

SENTENCES = [
    "The ferry leaves the harbour at seven, crosses the bay in under an hour, and turns back before the tide does.",
    "A ferrule is the metal ring that holds the bristles of a brush.",
    "Rain again.",
]
# "The quick brown fox jumps over the lazy dog."
PHONEMES = "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˈoʊvɚ ðə lˈeɪzi dˈɑːɡ."  # noqa: RUF001
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def tokens(repository, sentences):
    from transformers import AutoTokenizer  # which takes seconds, and most models do without

    return dict(AutoTokenizer.from_pretrained(repository)(sentences, padding=True, return_tensors="np"))


def _channels_first(images):
    return np.ascontiguousarray(np.stack(images).transpose(0, 3, 1, 2) / 127.5 - 1, np.float32)


def photos(count, height, width):
    pictures = [Image.fromarray(load_sample_image(name)) for name in ("china.jpg", "flower.jpg")[:count]]
    return _channels_first([picture.resize((width, height)) for picture in pictures])


def printed_text(count, height, width):
    pages = [Image.new("RGB", (width, height), "white") for _ in range(count)]
    for page, sentence in zip(pages, SENTENCES, strict=False):
        for top in range(4, height, 64):
            ImageDraw.Draw(page).text((4, top), sentence, "black", font_size=30)
    return _channels_first(pages)


def voice_path():
    return Path(hf_hub_download("rhasspy/piper-voices", VOICE))


def _voice_settings():
    return json.loads(Path(hf_hub_download("rhasspy/piper-voices", VOICE + ".json")).read_text())


def voice_feed(phonemes):
    """Both of Piper's noise scales are zero."""
    table = _voice_settings()["phoneme_id_map"]
    ids = [each for phoneme in "^" + phonemes for each in table[phoneme] + table["_"]] + table["$"]
    return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.float32([0, 1, 0])}


def speech():
    """About three seconds at 16 kHz."""
    audio = onnxruntime.InferenceSession(voice_path()).run(None, voice_feed(PHONEMES))[0].ravel()
    return resample_poly(audio, 16000, _voice_settings()["audio"]["sample_rate"]).astype(np.float32)
