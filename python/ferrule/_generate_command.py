"""`ferrule generate`. It needs the tokenizers package, so it is the one command that is not in the C program."""

import argparse
import io
import logging
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from . import _errors, _native, _options
from ._command_line import FILE, RUN_FAILED, UNAVAILABLE, Parser, fail, note
from ._generator import Generator, TokenSequence
from ._tokens import Sampling, pack_sampling, whole_number

if TYPE_CHECKING:
    from .text import Tokenizer

_EXIT_CODES: dict[type, int] = {
    _errors.InvalidArgumentError: 3,
    _errors.InvalidModelError: 4,
    _errors.UnsupportedError: 5,
    _errors.FileError: FILE,
    _errors.UnavailableError: UNAVAILABLE,
    _errors.OutOfMemoryError: 8,
    _errors.LimitExceededError: 8,
}
_INTERRUPTED = 130  # as a shell reports Ctrl-C
_EXAMPLES = """examples:
  ferrule generate smollm2 --prompt "Why is the sky blue?"
  ferrule generate smollm2 --system "Summarise this." --temperature 0.7 --seed 1 < notes.txt
  ferrule generate gpt2 --raw --prompt "Once upon a time" --max-tokens 50"""


class _LogAsNotes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.levelname.lower(), record.getMessage())


# ---- The command line ----


def _make_parser(words: Sequence[str]) -> Parser:
    parser = Parser(
        "generate",
        usage="%(prog)s FOLDER [--prompt TEXT] [FLAGS]",
        description="Streams a language model's answer to standard output, and its speed to standard error.\n"
        "The prompt goes through the model's chat template, if it has one.",
        epilog=_EXAMPLES,
    )
    add = parser.add
    add(parser, "folder", metavar="FOLDER", help="A folder of onnxruntime-genai or optimum, or a model in one")
    add(parser, "-p", "--prompt", metavar="TEXT", help="The prompt; without it, standard input is read")
    add(parser, "--system", metavar="TEXT", help="A system message to put before the prompt")
    add(parser, "--raw", action="store_true", help="Continue the prompt as it is, with no chat template")
    add(parser, "-n", "--max-tokens", metavar="N", type=int, default=1024, help="Stop after this many (%(default)s)")
    add(parser, "--ignore-stop", action="store_true", help="Go on through the tokens that end a text")
    add(parser, "--tokenizer", metavar="FOLDER", help="Where tokenizer.json is, if not beside the model")
    add(parser, "-v", "--verbose", action="count", default=0, help="Log what the library does; twice for more")
    sampling = parser.add_argument_group("sampling (without any, the likeliest token is chosen)")
    add(sampling, "--temperature", metavar="T", type=float, help="Divides the logits (1, given one of the next three)")
    add(sampling, "--top-k", metavar="K", type=int, help="Draw from the K likeliest tokens")
    add(sampling, "--top-p", metavar="P", type=float, help="Draw from the fewest whose probabilities add up to P")
    add(sampling, "--seed", metavar="N", type=int, help="The same seed gives the same text")
    add(sampling, "--repetition-penalty", metavar="R", type=float, help="Above 1, discourages tokens seen already")
    parser.add_options(words)
    return parser


def _parse(words: Sequence[str]) -> argparse.Namespace:
    """The result also has `options` and `sampling`, as keywords."""
    parser = _make_parser(words)
    args, unknown = parser.parse_flags(words)
    if unknown:
        parser.error(f"unexpected argument {unknown[0]!r} (a prompt needs --prompt before it, and quotes around it)")
    if args.raw and args.system is not None:
        parser.error("--system needs the chat template, which --raw turns off")
    if args.prompt is None and (sys.stdin is None or sys.stdin.isatty()):
        parser.error("give a prompt, with --prompt TEXT or on standard input")
    args.sampling = {name: getattr(args, name) for name in Sampling.__annotations__}
    try:
        whole_number("--max-tokens", args.max_tokens)
        pack_sampling(args.sampling)
        _native.check_options(_options.to_pairs(args.options))
    except _errors.InvalidArgumentError as error:
        parser.error(str(error))
    return args


def _standard_input() -> str:
    try:
        return io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig").read().removesuffix("\n")
    except UnicodeDecodeError as error:
        raise _errors.InvalidArgumentError(f"standard input is not UTF-8 text (at byte {error.start})") from None
    except OSError as error:
        raise _errors.FileError(f"cannot read standard input: {error.strerror}") from None


# ---- Generating ----


def _prompt_tokens(tokenizer: "Tokenizer", text: str, args: argparse.Namespace) -> tuple[list[int], bool]:
    """Also says whether the answer continues the prompt's text, rather than being a text of its own."""
    if args.raw or (not tokenizer.chat_template and args.system is None):
        return tokenizer.encode(text), True
    system = [] if args.system is None else [{"role": "system", "content": args.system}]
    return tokenizer.encode_chat([*system, {"role": "user", "content": text}]), False


def _read_prompt(generator: Generator, prompt: list[int]) -> TokenSequence:
    """An encoder-decoder model, such as T5, reads it with its encoder."""
    if not prompt:
        raise _errors.InvalidArgumentError("the prompt is empty, and a model needs at least one token to go on from")
    if not generator.encoder:
        sequence = generator.start()
        sequence.append(prompt)
        return sequence
    names = [port.name for port in generator.encoder.get_inputs()]
    if "input_ids" not in names:
        raise _errors.UnsupportedError(f"this model reads {', '.join(names)}, not text; use ferrule.Generator.start")
    if generator.start_token is None:
        raise _errors.InvalidModelError(f"no configuration file in {generator.folder} has a decoder_start_token_id")
    sequence = generator.start({"input_ids": [prompt]})
    sequence.append(generator.start_token)
    return sequence


def _show(pieces: Iterator[str]) -> None:
    """Writes past Python's buffer, which would otherwise be flushed again at exit after a failure."""
    with open(sys.stdout.fileno(), "w", encoding=sys.stdout.encoding, errors="backslashreplace", closefd=False) as out:
        try:
            for piece in pieces:
                print(piece, end="", file=out, flush=True)
        finally:
            print(file=out)


def _speed(count: int, passes: int, seconds: float) -> str:
    rate = f" at {passes / seconds:.1f} tokens/s" if passes > 0 else ""
    return f"{count} token{'s' * (count != 1)}{rate}"


def _generate(args: argparse.Namespace) -> None:
    try:
        from .text import Tokenizer, printable
    except ModuleNotFoundError as error:
        fail(UNAVAILABLE, error)

    if sys.stdout is None:
        fail(FILE, "cannot write to standard output: it is closed")
    text = _standard_input() if args.prompt is None else args.prompt
    if not text and not args.raw:  # with --raw, a tokenizer's start token may be prompt enough
        raise _errors.InvalidArgumentError("the prompt is empty; give one with --prompt TEXT or on standard input")
    generator = Generator(args.folder, **args.options)
    tokenizer = Tokenizer(args.tokenizer or generator.folder)
    prompt, continues = _prompt_tokens(tokenizer, text, args)
    _read_prompt(generator, prompt[:1])  # the first run loads the weights, which is no part of the prompt's speed
    began = time.perf_counter()
    sequence = _read_prompt(generator, prompt)
    read, length = time.perf_counter(), len(sequence)
    stop_tokens = [] if args.ignore_stop else tokenizer.stop_tokens(generator)
    tokens = sequence.generate(args.max_tokens, stop_tokens=stop_tokens, **args.sampling)
    try:
        _show(map(printable, tokenizer.stream(tokens, after=prompt if continues and not generator.encoder else ())))
    finally:
        count = len(sequence) - length  # the first of them came with the prompt, and cost no pass of its own
        answer = _speed(count, count - 1, time.perf_counter() - read)
        print(f"prompt: {_speed(len(prompt), len(prompt), read - began)}; answer: {answer}", file=sys.stderr)
    if count and sequence.tokens[-1] not in stop_tokens:
        is_full = len(sequence) == generator.context_length
        note("note", "the model's context is full" if is_full else f"stopped at --max-tokens {args.max_tokens}")


def main(words: Sequence[str]) -> None:
    args = _parse(words)
    level = [logging.WARNING, logging.INFO, logging.DEBUG][min(args.verbose, 2)]
    logging.basicConfig(handlers=[_LogAsNotes()], level=level)
    try:
        _generate(args)
    except _errors.Error as error:
        fail(next((code for cls, code in _EXIT_CODES.items() if isinstance(error, cls)), RUN_FAILED), error)
    except OSError as error:
        fail(FILE, f"cannot write to standard output: {error.strerror}")
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
