"""Turns the switch on: for this process with an import hook, and for its children through the environment."""

import os
import sys
from collections.abc import Mapping
from typing import Any

from . import _native, _options
from ._errors import FileError, InvalidArgumentError
from ._startup import _ferrule_switch as hook

LOG_VARIABLE = "FERRULE_SWITCH_LOG"
FALLBACK_VARIABLE = "FERRULE_SWITCH_FALLBACK"
STANDARD_ERROR = "-"

Log = str | os.PathLike[str] | None


def _option_variables(options: Mapping[str, Any]) -> dict[str, str]:
    pairs = _options.given_pairs(options)
    _native.check_options(pairs)
    variables = {}
    for name, value in ((os.fsdecode(name), os.fsdecode(value)) for name, value in pairs):
        if name != name.lower():
            raise InvalidArgumentError(f"the environment cannot carry {name!r}, since its name has capitals")
        variables[f"FERRULE_{name.upper().replace('.', '_')}"] = value
    return variables


def _writable_log(log: str | os.PathLike[str]) -> str:
    if log == STANDARD_ERROR:
        return STANDARD_ERROR
    try:
        open(log, "a").close()
    except OSError as error:
        raise FileError(f"cannot write to {os.fspath(log)}: {error.strerror}") from None
    return os.path.abspath(log)  # a child may work in another folder


def switch_variables(log: Log, fallback: bool | None, options: Mapping[str, Any]) -> dict[str, str]:
    """What the environment must gain, for every Python that starts with it to be switched."""
    variables = _option_variables(options) | {hook.SWITCH_VARIABLE: "1"}
    if log is not None:
        variables[LOG_VARIABLE] = _writable_log(log)
    if fallback is not None:
        variables[FALLBACK_VARIABLE] = "1" if fallback else "0"
    startup = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_startup")
    before = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    return variables | {"PYTHONPATH": os.pathsep.join([startup, *(each for each in before if each != startup)])}


def install(*, log: Log = None, fallback: bool | None = None, **options: Any) -> None:
    """From here on, `onnxruntime` means Ferrule, in this process and in the Python processes that it starts.

    `log` is a file that gains a line for each session, saying what runs it; "-" is standard error. A session that
    Ferrule cannot open goes to ONNX Runtime, if that is installed, with a warning; `fallback=False` makes it an error.
    Other keywords are Ferrule's options. All are kept as environment variables, and a later call adds to them.
    """
    os.environ.update(switch_variables(log, fallback, options))
    hook.add_finder()
    if sys.modules.get("onnxruntime") is not None:
        from . import _switch

        _switch.take_over_imported(sys.modules["onnxruntime"])
