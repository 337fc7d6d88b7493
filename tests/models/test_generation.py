"""Trained models generate what they do under ONNX Runtime, and the text layer agrees with transformers."""

import json
import os
import shutil
import subprocess
import sys

import generators
import language_models
import numpy as np
import onnxruntime
import pytest
import samples
from comparison import OUR_OPTIONS, TOLERANCE, open_onnxruntime
from decoding import OurGenerator, RunLoop, greedy, kl_divergence, log_probabilities
from scipy.io import wavfile
from scipy.signal import resample_poly
from support import BUILD, ROOT, assert_close
from tiny_text import TEMPLATE_CASES, TEMPLATE_WITH_EVERYTHING

import ferrule
from ferrule.text import Chat, Tokenizer

THREADS, STEPS = 2, 32
KL_FACTOR = 1.05
QUESTION = "What is the capital of France?"
small = pytest.mark.small


def run_python(*arguments, **keywords):
    environment = os.environ | {"PYTHONPATH": str(BUILD / "python")}
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment, **keywords)
    assert done.returncode == 0, done.stderr
    return done.stdout


def their_tokenizer(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


# ---- Tokens ----


@pytest.mark.parametrize("name", [pytest.param("smollm2", marks=small), "distilgpt2"])
def test_greedy_tokens_of_a_decoder(name):
    folder = generators.smollm2("genai-fp32") if name == "smollm2" else generators.optimum(name)
    prompt = Tokenizer(folder).encode(" ".join(samples.SENTENCES * 2) + " The ferry")
    ours, theirs = OurGenerator(folder, THREADS, **OUR_OPTIONS), RunLoop(onnxruntime, folder, THREADS)
    expected = greedy(theirs, prompt, STEPS)
    assert len(set(expected)) > 5
    assert greedy(ours, prompt, STEPS) == expected
    assert_close(ours.sequence.logits(), theirs.logits, TOLERANCE)
    assert ours.generator.describe()["cache"] == "paged"
    assert greedy(RunLoop(ferrule, folder, THREADS), prompt, STEPS) == expected


def encoder_case(name):
    """The folder, the encoder's inputs, and the decoder's prompt."""
    folder = generators.optimum(name)
    tokenizer = Tokenizer(folder)
    if name == "t5-small":
        ids = np.array([tokenizer.encode("translate English to German: " + samples.SENTENCES[0])])
        return folder, {"input_ids": ids, "attention_mask": np.ones_like(ids)}, [0]
    from transformers import WhisperFeatureExtractor

    extractor = WhisperFeatureExtractor.from_pretrained(folder)
    features = extractor(samples.speech(), sampling_rate=16000, return_tensors="np").input_features
    prompt = tokenizer.encode("<|startoftranscript|><|en|><|transcribe|><|notimestamps|>", add_special_tokens=False)
    return folder, {"input_features": features}, prompt


@pytest.mark.parametrize("layout", ["merged", "separate"])
@pytest.mark.parametrize("name", ["t5-small", pytest.param("whisper-tiny", marks=small)])
def test_greedy_tokens_of_an_encoder_decoder(name, layout, tmp_path):
    """ONNX Runtime reads the whole text at once, with no cache, and must find each token the likeliest in its place."""
    folder, inputs, prompt = encoder_case(name)
    left_out = {"merged": ["decoder_model.onnx", "decoder_with_past*"], "separate": ["*_merged.onnx"]}[layout]
    shutil.copytree(folder, tmp_path / name, ignore=shutil.ignore_patterns(*left_out), copy_function=os.symlink)
    generator = ferrule.Generator(tmp_path / name, threads=THREADS, **OUR_OPTIONS)
    sequence = generator.start(inputs)
    sequence.append(prompt)
    count = len(list(sequence.generate(2 * STEPS)))
    assert count > 8 and sequence.tokens[-1] in generator.stop_tokens

    (states,) = open_onnxruntime(folder / "encoder_model.onnx", THREADS).run(None, inputs)
    feed = {"input_ids": np.array([sequence.tokens]), "encoder_hidden_states": states}
    feed |= {"encoder_attention_mask": inputs["attention_mask"]} if "attention_mask" in inputs else {}
    logits = open_onnxruntime(folder / "decoder_model.onnx", THREADS).run(["logits"], feed)[0][0]
    assert sequence.tokens[len(prompt) :] == logits[len(prompt) - 1 : -1].argmax(1).tolist()
    assert_close(sequence.logits(), logits[-1], TOLERANCE)


@small
def test_four_bits_are_as_close_to_float32_as_under_onnxruntime():
    exact, rounded = generators.smollm2("genai-fp32"), generators.smollm2("genai-int4")
    text = language_models.english(exact, 256)
    expected = log_probabilities(RunLoop(onnxruntime, exact, THREADS), text)
    theirs = kl_divergence(expected, log_probabilities(RunLoop(onnxruntime, rounded, THREADS), text))
    ours = kl_divergence(expected, log_probabilities(OurGenerator(rounded, THREADS, **OUR_OPTIONS), text))
    assert 0 < ours <= KL_FACTOR * theirs


# ---- Text ----


@small
@pytest.mark.parametrize("form", ["source", "genai-int4"])  # the template is in tokenizer_config.json, or in its file
def test_the_chat_template_gives_the_tokens_that_transformers_gives(form):
    folder = generators.smollm2(form)
    ours, theirs = Tokenizer(folder), their_tokenizer(folder)
    turns = [
        {"role": role, "content": text}
        for role, text in zip(["user", "assistant", "user"], samples.SENTENCES, strict=True)
    ]
    for messages in turns[:1], turns, [{"role": "system", "content": "Réponds en français. 🙂\n"}, *turns]:
        for prompt in True, False:
            expected = theirs.apply_chat_template(messages, add_generation_prompt=prompt, return_dict=False)
            assert ours.encode_chat(messages, add_generation_prompt=prompt) == expected


@small
@pytest.mark.parametrize(("messages", "variables", "text"), TEMPLATE_CASES)
def test_transformers_renders_the_texts_that_the_quick_tests_expect(messages, variables, text):
    theirs = their_tokenizer(generators.smollm2("source"))
    theirs.chat_template, theirs.bos_token, theirs.eos_token = TEMPLATE_WITH_EVERYTHING, "<s>", "</s>"
    assert theirs.apply_chat_template(messages, tokenize=False, **{"add_generation_prompt": True} | variables) == text


@pytest.mark.parametrize("name", [pytest.param("smollm2", marks=small), "t5-small", "whisper-tiny"])
def test_encoding_and_streaming_agree_with_transformers(name):
    folder = generators.smollm2("source") if name == "smollm2" else generators.optimum(name)
    ours, theirs = Tokenizer(folder), their_tokenizer(folder)
    text = "Ça coûte 5 €, naïve café.\n\n日本語 🙂👍🏽 end"
    tokens = ours.encode(text)
    assert tokens == theirs.encode(text)
    pieces = list(ours.stream(tokens))
    assert "".join(pieces) == theirs.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    assert len(pieces) > 10 and not any("\N{REPLACEMENT CHARACTER}" in piece for piece in pieces)


@small
def test_the_command_answers_as_onnxruntime_does():
    folder = generators.smollm2("genai-fp32")
    tokenizer = their_tokenizer(folder)
    messages = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    tokens = [*greedy(RunLoop(onnxruntime, folder, THREADS), prompt, STEPS), tokenizer.eos_token_id]
    expected = tokenizer.decode(tokens[: tokens.index(tokenizer.eos_token_id)])
    assert "Paris" in expected
    assert run_python("-m", "ferrule", "generate", folder, "--prompt", QUESTION, "-n", str(STEPS)) == expected + "\n"


def test_the_command_translates_with_t5():
    prompt = "translate English to German: The house is wonderful."
    answer = run_python("-m", "ferrule", "generate", generators.optimum("t5-small"), "--prompt", prompt)
    assert answer == "Das Haus ist wunderbar.\n"


@small
def test_a_chat_that_keeps_its_cache_answers_as_a_new_one():
    generator = ferrule.Generator(generators.smollm2("genai-fp32"), threads=THREADS)
    chat, fresh = Chat(generator), Chat(generator)
    assert "Paris" in "".join(chat.reply(QUESTION, STEPS))
    fresh.messages = json.loads(json.dumps(chat.messages))
    answer = "".join(chat.reply("And of Italy?", STEPS))
    assert "Rome" in answer and answer == "".join(fresh.reply("And of Italy?", STEPS))


# ---- The examples ----


@small
def test_the_chat_example():
    lines = f"{QUESTION}\nAnd of Italy?\n"
    output = run_python(ROOT / "examples/chat.py", generators.smollm2("genai-int4"), "--max-tokens", "24", input=lines)
    assert 0 < output.index("Paris") < output.index("Rome")


@pytest.mark.parametrize(
    ("rate", "channels", "dtype"), [pytest.param(44100, 2, np.int16, marks=small), (16000, 1, np.float32)]
)
def test_the_transcription_example_hears_what_pytorch_hears(rate, channels, dtype, tmp_path):
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    speech, repository = samples.speech(), generators.OPTIMUM_EXPORTS["whisper-tiny"][0]
    processor = WhisperProcessor.from_pretrained(repository)
    features = processor(speech, sampling_rate=16000, return_tensors="pt").input_features
    tokens = WhisperForConditionalGeneration.from_pretrained(repository).generate(features, task="transcribe")
    (expected,) = processor.batch_decode(tokens, skip_special_tokens=True)
    assert "quick brown" in expected

    audio = resample_poly(speech, rate, 16000) * (2**15 if dtype == np.int16 else 1)
    wavfile.write(tmp_path / "fox.wav", rate, np.repeat(audio[:, None], channels, 1).astype(dtype))
    output = run_python(ROOT / "examples/transcribe.py", generators.optimum("whisper-tiny"), tmp_path / "fox.wav")
    assert output.strip() == expected.strip()
