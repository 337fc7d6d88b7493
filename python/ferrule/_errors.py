"""An exception for each of the library's status codes."""

import concurrent.futures
from typing import NoReturn


class Error(Exception):
    """The base of all Ferrule's exceptions."""


class InvalidArgumentError(Error, ValueError):
    """A wrong option, input or call."""


class InvalidModelError(Error, ValueError):
    """The file is not a well-formed model or bundle."""


class UnsupportedError(Error, NotImplementedError):
    """Well-formed, but nothing here can run it."""


class FileError(Error, OSError):
    """A file could not be read or written."""


class OutOfMemoryError(Error, MemoryError):
    """An allocation failed."""


class LimitExceededError(Error):
    """The model or its inputs are past one of the stated limits."""


class UnavailableError(Error):
    """A backend's library or a device is missing."""


class BackendError(Error, RuntimeError):
    """A backend failed to build or run."""


class CancelledError(Error, concurrent.futures.CancelledError):
    """The run was stopped on request."""


_BY_CODE: dict[int, type[Error]] = {
    1: InvalidArgumentError,
    2: InvalidModelError,
    3: UnsupportedError,
    4: FileError,
    5: OutOfMemoryError,
    6: LimitExceededError,
    7: UnavailableError,
    8: BackendError,
    9: CancelledError,
}

for _class in (Error, *_BY_CODE.values()):
    _class.__module__ = "ferrule"  # as tracebacks and pickles should name it


def from_status(code: int, message: str) -> Error:
    return _BY_CODE.get(code, Error)(message)


def refuse_name(name: object) -> NoReturn:
    raise InvalidArgumentError(f"{name!r} cannot name an input or output: a name is text, with no NUL in it")
