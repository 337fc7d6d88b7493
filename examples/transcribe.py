"""Transcribes a WAV file with Whisper, 30 seconds at a time. The encoder runs once for each such window.

pip install "ferrule[generate]" scipy transformers
python examples/transcribe.py FOLDER speech.wav [--language fr]

docs/exporting.md says how to get the folder. transformers only makes the spectrogram, and needs no PyTorch for that.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.io import wavfile
from scipy.signal import resample_poly
from transformers import GenerationConfig, WhisperFeatureExtractor

import ferrule
from ferrule.text import Tokenizer, printable


def read_wav(path: Path, wanted_rate: int) -> NDArray[np.float32]:
    """One channel of samples between -1 and 1."""
    rate, samples = wavfile.read(path)
    if samples.dtype.kind in "iu":  # WAV's 8-bit samples are unsigned, and the wider ones signed
        limits = np.iinfo(samples.dtype)
        samples = (samples.astype(np.float64) - limits.min) / (limits.max + 1 - limits.min) * 2 - 1
    mono = samples.mean(axis=1) if samples.ndim == 2 else samples
    return np.asarray(resample_poly(mono, wanted_rate, rate), np.float32)


def begin(sequence: ferrule.TokenSequence, config: GenerationConfig, language: str | None) -> None:
    """Appends Whisper's prompt, which names the language and the task unless the model knows only English."""
    sequence.append(config.decoder_start_token_id)
    if config.is_multilingual:
        logits = sequence.logits()
        likeliest = max(config.lang_to_id.values(), key=lambda token: logits[token])
        sequence.append([config.lang_to_id[f"<|{language}|>"] if language else likeliest])
        sequence.append([config.task_to_id["transcribe"]])
    sequence.append(config.no_timestamps_token_id)


def words(sequence: ferrule.TokenSequence, config: GenerationConfig) -> Iterator[int]:
    """As `sequence.generate()`, but never a token that Whisper's configuration bans, such as one for music."""
    banned = [*config.suppress_tokens, *config.begin_suppress_tokens]
    while len(sequence) < config.max_length:
        logits = sequence.logits()
        logits[banned] = -np.inf
        token = int(logits.argmax())
        if token in sequence.generator.stop_tokens:
            return
        yield token
        sequence.append(token)
        banned = config.suppress_tokens


def main() -> None:
    parser = argparse.ArgumentParser(description="Print what is said in a WAV file.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("audio", type=Path)
    parser.add_argument("--language", help="such as en or fr; without it, the model listens for the language")
    args = parser.parse_args()

    generator = ferrule.Generator(args.folder)
    tokenizer = Tokenizer(generator.folder)
    config = GenerationConfig.from_pretrained(generator.folder)
    spectrogram = WhisperFeatureExtractor.from_pretrained(generator.folder)
    if args.language and config.is_multilingual and f"<|{args.language}|>" not in config.lang_to_id:
        parser.error(f"the model knows no language {args.language!r}")
    try:
        audio = read_wav(args.audio, spectrogram.sampling_rate)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {args.audio} as a WAV file: {error}")

    for first in range(0, len(audio), spectrogram.n_samples):
        window = audio[first : first + spectrogram.n_samples]
        features = spectrogram(window, sampling_rate=spectrogram.sampling_rate, return_tensors="np").input_features
        sequence = generator.start({"input_features": features})
        begin(sequence, config, args.language)
        for piece in tokenizer.stream(words(sequence, config)):
            print(printable(piece), end="", flush=True)
    print()


if __name__ == "__main__":
    try:
        main()
    except ferrule.Error as error:
        sys.exit(f"error: {error}")
