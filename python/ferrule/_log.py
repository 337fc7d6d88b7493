"""The library's log lines go to the logger "ferrule"."""

import atexit
import logging

from . import _native

logger = logging.getLogger("ferrule")
_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING)


def emit(level: int, message: str) -> None:
    logger.log(_LEVELS[level], "%s", message)


def escaped(text: str) -> str:
    """The text as one line, which cannot steer a terminal."""
    return "".join(each if each.isprintable() else f"\\u{ord(each):04x}" for each in text)


def follow_logger_level() -> None:
    """Spares the library from writing lines that the logger would drop."""
    _native.set_log_level(sum(not logger.isEnabledFor(level) for level in _LEVELS[:-1]))


follow_logger_level()
atexit.register(_native.flush_log)
