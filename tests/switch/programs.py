"""Programs that use packages built on ONNX Runtime, as their manuals do. None of them knows of Ferrule.

Usage: programs.py NAME ANSWERS.npz, in a folder with the inputs that conftest.py makes.
Each program loads its model and returns its work, which is done ROUNDS times (once by default) and timed.
"""

import importlib.util
import os
import sys
import time
from pathlib import Path

import numpy as np

MINILM = "Xenova/all-MiniLM-L6-v2"
WORDS = "the ferry leaves the harbour at seven and turns back before the tide does while rain falls on the bay".split()  # noqa: SIM905
TEXTS = [" ".join(np.random.default_rng(seed).choice(WORDS, 3 + 5 * seed % 40)) for seed in range(48)]


def _fastembed(**keywords):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    source = ModelSource(hf=MINILM)
    TextEmbedding.add_custom_model(MINILM, PoolingType.MEAN, True, source, dim=384, model_file="onnx/model.onnx")
    model = TextEmbedding(MINILM, specific_model_path="minilm")
    return lambda: {"embeddings": np.stack(list(model.embed(TEXTS, batch_size=8, **keywords)))}


def fastembed():
    return _fastembed()


def fastembed_parallel():
    return _fastembed(parallel=2)


def piper():
    from piper import PiperVoice, SynthesisConfig

    voice, settings = PiperVoice.load("voice.onnx"), SynthesisConfig(noise_scale=0, noise_w_scale=0)
    text = "The ferry leaves the harbour at seven. Rain again."
    return lambda: {"audio": np.concatenate([each.audio_float_array for each in voice.synthesize(text, settings)])}


def faster_whisper_vad():
    from faster_whisper.vad import VadOptions, get_speech_timestamps, get_vad_model

    speech, silence = np.load("speech.npy"), np.zeros(32000, np.float32)
    audio, model = np.concatenate([silence, speech] * 3), get_vad_model()

    def work():
        spans = get_speech_timestamps(audio, VadOptions(min_silence_duration_ms=500))
        assert len(spans) == 3
        probabilities = model(audio[: len(audio) // 512 * 512].copy())
        return {"spans": [(each["start"], each["end"]) for each in spans], "probabilities": probabilities}

    return work


def nudenet():
    from nudenet import NudeDetector

    detector = NudeDetector()

    def work():
        found = detector.detect("astronaut.png") + detector.detect_batch(["astronaut.png"] * 3, batch_size=2)[2]
        assert "FACE_FEMALE" in [each["class"] for each in found]
        return {key: [each[key] for each in found] for key in ("class", "score", "box")}

    return work


def sentence_transformers():
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("minilm", backend="onnx", model_kwargs={"file_name": "onnx/model.onnx"})
    return lambda: {"embeddings": model.encode(TEXTS, batch_size=8, normalize_embeddings=True)}


def optimum_encoder():
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    batch = AutoTokenizer.from_pretrained("minilm")(TEXTS[:8], padding=True, return_tensors="pt")
    models = {
        name: ORTModelForFeatureExtraction.from_pretrained("minilm", subfolder="onnx", use_io_binding=name == "bound")
        for name in ("plain", "bound")
    }
    return lambda: {name: model(**batch).last_hidden_state.numpy() for name, model in models.items()}


def _generate(kind, folder, prompt):
    from transformers import AutoTokenizer

    batch = AutoTokenizer.from_pretrained(folder)(prompt, return_tensors="pt")
    plain, bound = (kind.from_pretrained(folder, use_io_binding=each) for each in (False, True))
    return lambda: {
        "greedy": plain.generate(**batch, max_new_tokens=24, do_sample=False).numpy(),
        "bound": bound.generate(**batch, max_new_tokens=24, do_sample=False).numpy(),
        "beams": plain.generate(**batch, max_new_tokens=8, num_beams=2, do_sample=False).numpy(),
    }


def optimum_decoder():
    from optimum.onnxruntime import ORTModelForCausalLM

    return _generate(ORTModelForCausalLM, "distilgpt2", "The ferry leaves the harbour at")


def optimum_translation():
    from optimum.onnxruntime import ORTModelForSeq2SeqLM

    return _generate(ORTModelForSeq2SeqLM, "t5-small", "translate English to German: The ferry leaves at seven.")


def ultralytics():
    """nudenet's detector is a trained YOLOv8, as ultralytics exported it."""
    from ultralytics import YOLO
    from ultralytics.utils import ASSETS

    model = YOLO(Path(importlib.util.find_spec("nudenet").origin).with_name("320n.onnx"), task="detect")

    def work():
        pictures = ["astronaut.png", ASSETS / "zidane.jpg", ASSETS / "bus.jpg"]
        boxes = np.concatenate([model(each, verbose=False)[0].boxes.data.numpy() for each in pictures])
        assert len(boxes) >= 2
        return {"corners": boxes[:, :4], "scores": boxes[:, 4], "classes": boxes[:, 5].astype(int)}

    return work


def magika():
    from magika import Magika

    model = Magika()

    def work():
        results = model.identify_paths([Path(__file__), Path("astronaut.png"), Path("voice.onnx.json")])
        assert [str(each.output.label) for each in results] == ["python", "png", "json"]
        return {"scores": [each.score for each in results]}

    return work


def rapidocr():
    from PIL import Image, ImageDraw
    from rapidocr import RapidOCR

    lines, page, reader = ("The ferry leaves at seven", "Rain again in 2031"), Image.new("RGB", (640, 160)), RapidOCR()
    for row, line in enumerate(lines):
        ImageDraw.Draw(page).text((16, 24 + 64 * row), line, "white", font_size=32)

    def work():
        result = reader(255 - np.array(page))
        assert result.txts == lines
        return {"scores": result.scores, "boxes": result.boxes}

    return work


if __name__ == "__main__":
    moments = [time.perf_counter()]
    work = globals()[sys.argv[1]]()
    for _ in range(int(os.environ.get("ROUNDS", "1"))):
        moments.append(time.perf_counter())
        answers = work()
    load, *rounds = np.diff([*moments, time.perf_counter()]) * 1000
    print(f"load {load:.0f} ms, first {rounds[0]:.1f} ms, best {min(rounds):.1f} ms")
    np.savez(sys.argv[2], **answers)
