"""The library's log lines go to the logger "ferrule"."""

import atexit
import logging
import os
import sys
import warnings

from . import _native

logger = logging.getLogger("ferrule")
_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING)
_PACKAGE_FOLDER = os.path.dirname(__file__) + os.sep


def emit(level: int, message: str) -> None:
    logger.log(_LEVELS[level], "%s", message)


def escaped(text: str) -> str:
    """The text as one line, which cannot steer a terminal."""
    return "".join(each if each.isprintable() else f"\\u{ord(each):04x}" for each in text)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issues a Python warning, which blames the nearest caller outside Ferrule."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        frame, level = frame.f_back, level + 1
    warnings.warn(escaped(message), category, stacklevel=level)


def follow_logger_level() -> None:
    """Spares the library from writing lines that the logger would drop."""
    _native.set_log_level(sum(not logger.isEnabledFor(level) for level in _LEVELS[:-1]))


follow_logger_level()
atexit.register(_native.flush_log)
