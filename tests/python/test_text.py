"""ferrule.text: the tokenizer's files, streaming, chat templates and Chat."""

import json
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
from tiny_text import (
    TEMPLATE_CASES,
    TEMPLATE_WITH_EVERYTHING,
    chat,
    save_model,
    save_tokenizer,
    text_of,
    tokens_of,
)

import ferrule
from ferrule.text import Chat, Tokenizer, printable

HELLO = chat(user="Hello")
KINDS = ["byte_level", "sentencepiece"]

# ---- Encoding and streaming ----


def test_encoding_ignores_the_truncation_and_padding_of_training(tmp_path):
    saved = tokenizers.Tokenizer.from_file(path := str(save_tokenizer(tmp_path) / "tokenizer.json"))
    saved.enable_truncation(3)
    saved.enable_padding(length=20)
    saved.save(path)
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode("naïve") == [1, *tokens_of("naïve")]
    assert tokenizer.encode("naïve", add_special_tokens=False) == tokens_of("naïve")
    assert tokenizer.decode(np.array([1, *tokens_of("naïve"), 2, 9999])) == "naïve"
    assert tokenizer.decode([1, *tokens_of("a")], skip_special_tokens=False) == "<s>a"


@pytest.mark.parametrize("kind", KINDS)
def test_a_stream_gives_each_character_as_soon_as_it_is_whole(kind, tmp_path):
    tokenizer, text = Tokenizer(save_tokenizer(tmp_path, kind)), "a é日 🙂!"
    tokens = iter(tokenizer.encode(text))
    for place, piece in enumerate(tokenizer.stream(tokens)):
        assert piece == text[place]
        assert tokens.__length_hint__() == len(text[place + 1 :].encode())
    assert place == len(text) - 1


def test_a_stream_keeps_the_space_after_a_prompt(tmp_path):
    tokenizer = Tokenizer(save_tokenizer(tmp_path, "sentencepiece"))
    assert "".join(tokenizer.stream(tokens_of(" world"))) == "world"
    assert "".join(tokenizer.stream(tokens_of(" world"), after=tokenizer.encode("Olá"))) == " world"
    assert "".join(tokenizer.stream([*tokens_of("a"), 0, 1, *tokens_of(" b")])) == "a b"


@pytest.mark.parametrize("kind", KINDS)
def test_a_stream_survives_bytes_that_are_not_utf8(kind, tmp_path):
    tokenizer = Tokenizer(save_tokenizer(tmp_path, kind))
    assert "".join(tokenizer.stream(tokens_of(b"\xc3\xa9\xe2a\xe2"))) == "é\ufffda\ufffd"


def test_a_stream_of_random_bytes_is_their_text(tmp_path):
    tokenizer, numbers = Tokenizer(save_tokenizer(tmp_path)), np.random.default_rng(0)
    for _ in range(50):
        tokens = numbers.choice([0, *tokens_of("a é日🙂")], 30).tolist()
        assert "".join(tokenizer.stream(tokens)) == text_of(tokens)


def test_printable_escapes_what_drives_a_terminal():
    assert printable("a\tb\né🙂\\") == "a\tb\né🙂\\"
    assert printable("\x1b[2J\x07\r\x00\x9b\u202e") == r"\u001b[2J\u0007\r\u0000\u009b\u202e"


# ---- Chat templates ----


@pytest.mark.parametrize(("messages", "variables", "text"), TEMPLATE_CASES)
def test_a_template_has_the_helpers_that_it_expects(messages, variables, text, tmp_path):
    tokenizer = Tokenizer(save_tokenizer(tmp_path, chat_template=TEMPLATE_WITH_EVERYTHING))
    assert tokenizer.render_chat(messages, **variables) == text


def test_a_chat_gets_no_second_start_token(tmp_path):
    expected = [1, *tokens_of("user: Hello"), 2, *tokens_of("assistant: ")]
    assert Tokenizer(save_tokenizer(tmp_path)).encode_chat(HELLO) == expected


def test_where_templates_and_special_tokens_are_found(tmp_path):
    def rendered(**variables):
        return Tokenizer(tmp_path).render_chat(HELLO, **variables)

    save_tokenizer(tmp_path, chat_template=None, eos_token={"content": "<pad>"}, pad_token=None, add_bos_token=True)
    with pytest.raises(ferrule.UnsupportedError, match="has no chat template"):
        rendered()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "{{ eos_token }}|{{ pad_token }}"}))
    assert rendered() == "<pad>|"
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"pad_token": {"content": "<s>"}}))
    assert rendered() == "<pad>|<s>"
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    save_tokenizer(tmp_path, chat_template=named)
    assert (rendered(), rendered(tools=[{}])) == ("plain", "tools")
    (tmp_path / "chat_template.jinja").write_text("its file\n")
    assert rendered() == "its file"


def test_files_saved_on_windows(tmp_path):
    save_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}\n{{ 'é\n' }}\n")
    for file in tmp_path.iterdir():
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert Tokenizer(tmp_path).encode_chat(HELLO) == [1, *tokens_of("\né\n")]


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        ("{{ raise_exception('No \x1b users') }}", ferrule.InvalidArgumentError, r"refuses .*No \\x1b users"),
        ("\n{% if %}", ferrule.InvalidModelError, "malformed at line 2"),
        ("{{ messages[0].content + 1 }}", ferrule.InvalidModelError, "failed on these messages: TypeError"),
        ("{{ raise_exception.__globals__.keys() }}", ferrule.InvalidModelError, "sandbox forbids"),
        ("{{ messages[0].clear() }}", ferrule.InvalidModelError, "sandbox forbids"),
        ("{% include 'tokenizer.json' %}", ferrule.InvalidModelError, "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", ferrule.InvalidModelError, "RecursionError"),
    ],
)
def test_a_template_that_fails(template, error, message, tmp_path):
    messages = chat(user="Hello")
    with pytest.raises(error, match=message):
        Tokenizer(save_tokenizer(tmp_path, chat_template=template)).render_chat(messages)
    assert messages == HELLO


# ---- Bad input ----


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("tokenizer.json", b"", r"tokenizer\.json is malformed"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("tokenizer_config.json", b'{"a": 1,}', r"tokenizer_config\.json is malformed: .*line 1"),
        ("tokenizer_config.json", b"[]", "expected a JSON object"),
        ("tokenizer_config.json", b'{"chat_template": [1]}', "neither text nor a list"),
        ("chat_template.jinja", "é".encode("utf-16"), r"chat_template\.jinja is not UTF-8"),
    ],
)
def test_a_damaged_file_is_named(file, content, message, tmp_path):
    (save_tokenizer(tmp_path) / file).write_bytes(content)
    with pytest.raises(ferrule.InvalidModelError, match=message):
        Tokenizer(tmp_path)


def test_wrong_arguments(tmp_path):
    with pytest.raises(ferrule.FileError, match=r"there is no .*tokenizer\.json"):
        Tokenizer(tmp_path)
    tokenizer = Tokenizer(save_tokenizer(tmp_path))
    for call, argument, message in [
        (tokenizer.encode, b"bytes", "expected text"),
        (tokenizer.encode, "caf\udce9", "not valid Unicode at character 3"),
        (tokenizer.decode, [-1], "out of range"),
        (tokenizer.render_chat, "Hello", "a list of dicts"),
        (tokenizer.render_chat, [], "a list of dicts"),
        (Chat, tmp_path, "takes a ferrule.Generator"),
    ]:
        with pytest.raises(ferrule.InvalidArgumentError, match=message):
            call(argument)


@pytest.mark.parametrize("package", ["tokenizers", "jinja2"])
def test_a_missing_package_names_the_extra(package):
    script = f"import sys; sys.modules[{package!r}] = None; import ferrule; ferrule.Generator; ferrule.text"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stderr.endswith(f"needs the package {package}: pip install 'ferrule[generate]'\n")


# ---- Chat ----


def expected_answer(model, messages, count):
    prompt = [1]
    for message in messages:
        prompt += [*tokens_of(f"{message['role']}: {message['content']}"), 2]
    tokens = [*model.greedy(prompt + tokens_of("assistant: "), count), 2]
    return text_of(tokens[: tokens.index(2)])


class Counting:
    """A sequence that notes how many tokens each `append` has."""

    def __init__(self, sequence):
        self.sequence, self.counts = sequence, []

    def __getattr__(self, name):
        return getattr(self.sequence, name)

    def append(self, tokens):
        self.counts.append(len(tokens))
        self.sequence.append(tokens)


def test_a_chat_reads_only_what_is_new_and_answers_as_from_scratch(tmp_path):
    model = save_model(tmp_path)
    talk = Chat(ferrule.Generator(tmp_path, threads=1), system="Be brief. " * 10)
    talk.sequence = Counting(talk.sequence)
    for turn, question in enumerate(["One", "Two", "Three"]):
        if turn == 2:
            talk.messages[0]["content"] = "Be wordy."
        answer = "".join(talk.reply(question, 6))
        assert talk.messages[-2:] == chat(user=question, assistant=answer)
        assert answer and answer == expected_answer(model, talk.messages[:-1], 6)
    first, second, third = talk.sequence.counts
    assert first > 100 and second < 45 and third > 70


def test_an_answer_can_be_asked_for_again_or_left_unfinished(tmp_path):
    save_model(tmp_path)
    talk = Chat(ferrule.Generator(tmp_path, threads=1))
    answer = "".join(talk.reply("One", 12))
    del talk.messages[-2:]
    pieces = talk.reply("One", 12)
    piece = next(pieces)
    assert answer.startswith(piece) and talk.messages[-1]["content"] == piece != answer
    talk.reply("Two", 12)
    length = len(talk.sequence)
    assert list(pieces) == [] and len(talk.sequence) == length


def test_a_cancellation_that_came_too_late_spares_the_next_answer(tmp_path):
    model = save_model(tmp_path)
    talk = Chat(ferrule.Generator(tmp_path, threads=1))
    pieces = talk.reply("One", 12)
    talk.sequence.cancel()
    with pytest.raises(ferrule.CancelledError):
        next(pieces)
    talk.sequence.cancel()
    assert "".join(talk.reply("Two", 6)) == expected_answer(model, talk.messages[:-1], 6)


def test_a_message_that_does_not_fit_leaves_the_chat_usable(tmp_path):
    model = save_model(tmp_path, context=64)
    talk = Chat(ferrule.Generator(tmp_path, threads=1))
    with pytest.raises(ferrule.LimitExceededError):
        talk.reply("long " * 20)
    with pytest.raises(ferrule.InvalidArgumentError, match="temperature"):
        talk.reply("Hello", temperature=-1)
    assert talk.messages == []
    assert "".join(talk.reply("Hello", 4)) == expected_answer(model, HELLO, 4)


def test_the_tokenizers_end_of_text_also_stops(tmp_path):
    save_model(tmp_path)
    generator = ferrule.Generator(tmp_path, threads=1)
    assert Tokenizer(save_tokenizer(tmp_path, eos_token="<pad>")).stop_tokens(generator) == [2, 0]
    assert Tokenizer(save_tokenizer(tmp_path, eos_token="<none>")).stop_tokens(generator) == [2]
