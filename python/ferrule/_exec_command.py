"""`ferrule exec`. The command takes this process's place, so its exit status and its signals are its own."""

import argparse
import os
import signal
from collections.abc import Sequence

from . import _errors
from ._command_line import FILE, Parser, fail
from ._install import STANDARD_ERROR, switch_variables

_CANNOT_RUN, _NOT_FOUND = 126, 127  # as a shell reports them
_EXAMPLES = """examples:
  ferrule exec -- python app.py
  ferrule exec -v --threads 2 -- piper -m voice.onnx -f hello.wav -- Hello
  ferrule exec --log sessions.log --no-fallback -- pytest"""


def _make_parser(words: Sequence[str]) -> Parser:
    parser = Parser(
        "exec",
        usage="%(prog)s [FLAGS] -- COMMAND...",
        description="Runs a command so that `onnxruntime` means Ferrule, in every Python process that it starts.",
        epilog=_EXAMPLES,
    )
    parser.add(parser, "command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    log = parser.add_mutually_exclusive_group()
    shown = "Say on standard error what runs each session"
    parser.add(log, "-v", "--verbose", dest="log", action="store_const", const=STANDARD_ERROR, help=shown)
    parser.add(log, "--log", metavar="FILE", help="Append those lines to a file")
    shown = "Give ONNX Runtime the sessions that Ferrule cannot open (true)"
    parser.add(parser, "--fallback", action=argparse.BooleanOptionalAction, help=shown)
    parser.add_options(words[: words.index("--")] if "--" in words else words)
    return parser


def main(words: Sequence[str]) -> None:
    parser = _make_parser(words)
    args, _ = parser.parse_flags(words)
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command or not command[0]:
        parser.error("give a command to run")
    try:
        variables = switch_variables(args.log, args.fallback, args.options)
    except _errors.InvalidArgumentError as error:
        parser.error(str(error))
    except _errors.FileError as error:
        fail(FILE, error)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # Python ignores it, which the command would inherit
    try:
        os.execvpe(command[0], command, dict(os.environ) | variables)
    except OSError as error:
        code = _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN
        fail(code, f"cannot run {command[0]!r}: {error.strerror}")
