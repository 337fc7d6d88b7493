"""`ferrule generate`, which is in the Python package, and the chat example."""

import io
import os
import re
import signal
import subprocess
import sys

import onnx
import pytest
from support import ROOT, make_model, node, random, run_cli
from tiny_text import save_model, save_tokenizer, text_of, tokens_of

import ferrule
from ferrule import _generate_command
from ferrule.text import Chat, printable

COMMAND = [sys.executable, "-m", "ferrule", "generate"]


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return save_model(tmp_path / "tiny", context=128)


def generate(*arguments, expect=0, command=COMMAND, stdin=b"", **environment):
    done = subprocess.run([*command, *arguments], input=stdin, capture_output=True, env=os.environ | environment)
    assert done.returncode == expect, done.stderr.decode()
    return done.stdout.decode(), done.stderr.decode()


def shown(tokens):
    return printable(text_of(tokens)) + "\n"


def test_it_applies_the_chat_template_and_shows_the_speed(model):
    prompt = [1, *tokens_of("system: Be brief."), 2, *tokens_of("user: Olá"), 2, *tokens_of("assistant: ")]
    output, notes = generate("tiny", "--system", "Be brief.", "--prompt", "Olá", "-n", "12", "--ignore-stop")
    assert output == shown(model.greedy(prompt, 12))
    speed = r"tokens at [\d.]+ tokens/s"
    assert re.fullmatch(f"prompt: {len(prompt)} {speed}; answer: 12 {speed}\nnote: stopped at --max-tokens 12\n", notes)


def test_a_raw_prompt_from_standard_input_and_a_stop_token(model, tmp_path):
    tokens = model.greedy([1, *tokens_of("a\nb")], 20)
    stop = next(token for token in tokens[3:] if token not in tokens[:3] and token in tokens_of(bytes(range(33, 127))))
    (tmp_path / "words").mkdir()
    save_tokenizer(tmp_path / "words", eos_token=text_of([stop]))
    output, notes = generate("tiny/model.onnx", "--raw", "--tokenizer", "words", stdin=b"\xef\xbb\xbfa\r\nb\r\n")
    assert output == shown(tokens[: tokens.index(stop)]) and "note" not in notes


def test_sampling_flags_and_options_arrive_and_no_control_character_leaves(tmp_path):
    save_tokenizer(tmp_path / "tiny", chat_template=None)
    flags = "--temperature 9 --top-k 200 --top-p .99 --repetition-penalty 1.5 --seed 3 --ignore-stop"
    options = "--threads=1 --no-winograd --compile_mode strict --cuda.library /nowhere -v"
    output, notes = generate("tiny", "-p", "Hi", *flags.split(), *options.split())
    keywords = {"temperature": 9, "top_k": 200, "top_p": 0.99, "repetition_penalty": 1.5, "seed": 3}
    tokens = list(ferrule.Generator("tiny", threads=1).generate([1, *tokens_of("Hi")], stop_tokens=[], **keywords))
    assert output == shown(tokens)
    assert r"\u001" in output and not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f]", output)
    assert notes.startswith("info: ") and notes.endswith("note: the model's context is full\n")


def test_an_encoder_reads_the_prompt(tmp_path):
    model = save_model(tmp_path / "pair", "encoder_decoder")
    output, _ = generate("pair", "--raw", "-p", "Hi", "-n", "6", "--ignore-stop", PYTHONIOENCODING="ascii")
    assert output.encode() == shown(model.greedy([0], 6, [1, *tokens_of("Hi")])).encode("ascii", "backslashreplace")


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("", 2, "FOLDER"),
        ("tiny Hello", 2, "a prompt needs --prompt"),
        ("tiny -p a --treads 2", 2, "did you mean '--threads'"),
        ("tiny -p a --compile-mode lazzy", 2, "did you mean 'lazy'"),
        ("tiny -p a --top-p 90", 2, "top_p must be above 0 and at most 1"),
        ("tiny -p a --raw --system b", 2, "--system needs the chat template"),
        ("tiny", 3, "the prompt is empty"),
        ("tiny -p caf\udce9", 3, "not valid Unicode"),
        ("tiny -p " + "a" * 200, 8, "128"),
        ("tiny -p a --tokenizer \x1b[2J", 6, r"there is no \u001b[2J/tokenizer.json"),
        ("nowhere -p a", 6, "nowhere"),
        ("relu.onnx -p a", 5, "no decoder"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_errors(line, code, message, capsys, monkeypatch):
    """In this process, which is quicker."""
    onnx.save(make_model([node("Relu", "x", "y")], {"x": random(2)}, "y"), "relu.onnx")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))
    with pytest.raises(SystemExit) as ending:
        _generate_command.main(line.split())
    output, notes = capsys.readouterr()
    assert ending.value.code == code and output == "" and re.fullmatch(r"error: .*\n", notes) and message in notes


def test_without_the_extra_it_says_what_to_install():
    script = "import sys; sys.modules['tokenizers'] = None; from ferrule.__main__ import main; main()"
    _, notes = generate("generate", "tiny", "-p", "a", command=[sys.executable, "-c", script], expect=7)
    assert notes == "error: working with text needs the package tokenizers: pip install 'ferrule[generate]'\n"


def test_the_c_program_points_to_the_package():
    assert "python -m ferrule generate" in run_cli("generate", "tiny", "--prompt", "a", expect=7).stderr
    assert "ferrule[generate]" in run_cli("generate", "--help").stdout


def test_help_fits_and_the_manual_has_every_flag():
    text, _ = generate("help", "generate", command=COMMAND[:-1])
    assert max(map(len, text.splitlines())) <= 100
    flags, manual = re.findall(r"--[a-z-]+", text.partition("the library's")[0]), (ROOT / "docs/cli.md").read_text()
    assert len(flags) > 10 and [flag for flag in flags if flag not in manual] == []


@pytest.mark.parametrize("how", ["ctrl-c", "closed pipe"])
def test_it_streams_and_can_be_stopped(how, tmp_path):
    save_model(tmp_path / "long", context=2**16)
    arguments = ["long", "-p", "a", "-n", "60000", "--ignore-stop", "--temperature", "9"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [*COMMAND, *arguments], **pipes, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL)
    ) as child:
        assert child.stdout.read(1)
        if how == "ctrl-c":
            child.send_signal(signal.SIGINT)
            assert re.fullmatch(r"prompt: .*\n", child.communicate()[1].decode()) and child.returncode == 130
        else:
            child.stdout.close()
            assert child.stderr.read() == b"" and child.wait() == -signal.SIGPIPE


def test_a_full_disk_is_an_error():
    with open("/dev/full", "w") as full:
        done = subprocess.run([*COMMAND, "tiny", "-p", "a", "-n", "2"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 6 and done.stderr.endswith("cannot write to standard output: No space left on device\n")


def test_a_closed_output_is_an_error():
    _, notes = generate("tiny", "-p", "a", command=["sh", "-c", '"$@" >&-', "sh", *COMMAND], expect=6)
    assert notes == "error: cannot write to standard output: it is closed\n"


def test_the_chat_example():
    chat, example = Chat(ferrule.Generator("tiny", threads=1)), [sys.executable, ROOT / "examples/chat.py"]
    expected = "".join(printable("".join(chat.reply(line, 5))) + "\n" for line in ("One", "Two"))
    assert generate("tiny", "--max-tokens", "5", command=example, stdin=b"One\nTwo\n")[0] == expected
