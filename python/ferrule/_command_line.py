"""What the commands that are written in Python share: the C program's style of errors, and its options as flags."""

import argparse
import difflib
import itertools
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from . import _native
from ._log import escaped

# The C program's exit codes.
USAGE, FILE, UNAVAILABLE, RUN_FAILED = 2, 6, 7, 9
_OPTIONS_IN_HELP = ("threads", "device", "precision")


def note(label: str, message: object) -> None:
    print(f"{label}: {escaped(str(message))}", file=sys.stderr)


def fail(code: int, message: object) -> NoReturn:
    note("error", message)
    sys.exit(code)


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, **texts: Any) -> None:
        super().__init__(
            prog=f"ferrule {command}",
            formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, max_help_position=30, width=100),
            allow_abbrev=False,
            **texts,
        )
        self._flags: list[str] = []
        self._option_names: list[str] = []

    def error(self, message: str) -> NoReturn:
        fail(USAGE, f"{message}; see '{self.prog} --help'")

    def add(self, group: Any, *names: str, **details: Any) -> None:
        """Adds an argument to the group, and notes its flags for suggestions."""
        self._flags.extend(group.add_argument(*names, **details).option_strings)

    def add_options(self, words: Sequence[str]) -> None:
        """Adds a flag for each of the library's options, and for each backend's setting among the words."""
        library = self.add_argument_group("the library's options ('ferrule help options' lists them all)")
        rows = [row for row in itertools.takewhile(bool, map(_native.option_at, itertools.count())) if row]
        options = {name: (syntax, f"{text} ({default})") for name, syntax, default, text in rows if "." not in name}
        for name, (syntax, meaning) in options.items():
            spellings = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
            shown = meaning.replace("%", "%%") if name in _OPTIONS_IN_HELP else argparse.SUPPRESS
            if syntax == "BOOL":
                self.add(library, *spellings, dest=name, action=argparse.BooleanOptionalAction, help=shown)
            else:
                self.add(library, *spellings, dest=name, metavar=syntax, help=shown)
        # A backend's settings, such as --openvino.NUM_STREAMS, are in no table.
        settings = {name for word in words if word.startswith("--") and "." in (name := word[2:].partition("=")[0])}
        settings = {name for name in settings if " " not in name}
        for name in settings:
            library.add_argument(f"--{name}", dest=name, help=argparse.SUPPRESS)
        self._option_names = [*options, *sorted(settings)]

    def parse_flags(self, words: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
        """The arguments, with the library's `options` as keywords, and the words that are left over."""
        args, unknown = self.parse_known_args(words)
        if unknown and unknown[0].startswith("-"):
            flag = unknown[0].partition("=")[0]
            hint = "".join(f" (did you mean '{near}'?)" for near in difflib.get_close_matches(flag, self._flags, 1))
            self.error(f"unknown flag {flag}{hint}")
        args.options = {name: getattr(args, name) for name in self._option_names}
        return args, unknown
