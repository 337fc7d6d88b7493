"""An exception for each of the library's status codes.

Each also derives from the class that ONNX Runtime raises for the same mistake, so that a program's handlers go on
working. Where ONNX Runtime's class depends on the operator or on the check that failed, it derives from each of them.
"""

import concurrent.futures
import errno
import functools
import os
import re
from typing import Any, NoReturn, Self

from . import _status
from ._status import Fail, InvalidArgument, InvalidGraph, InvalidProtobuf, NoSuchFile, RuntimeException
from ._status import also_raise_as as also_raise_as


class Error(Exception):
    """The base of all Ferrule's exceptions."""

    def _also(self, *bases: type[Exception]) -> Self:
        """The same error, of a subclass that handlers of these classes catch too."""
        own, earlier = getattr(self, "_made_from", (type(self), ()))
        added = tuple(base for base in bases if not isinstance(self, base))
        error: Self = _combined(own, earlier + added, *self.args) if added else self
        return error


@functools.cache
def _subclass(own: type[Error], bases: tuple[type[Exception], ...]) -> type[Error]:
    def reduce(error: Error) -> tuple[Any, ...]:
        return _combined, (own, bases, *error.args), vars(error)

    members = {"__module__": "ferrule", "__reduce__": reduce, "_made_from": (own, bases)}
    return type(own.__name__, (own, *bases), members)


def _combined(own: type, bases: tuple[type, ...], *arguments: object) -> Any:
    return _subclass(own, bases)(*arguments)


class InvalidArgumentError(Error, ValueError, InvalidArgument):
    """A wrong option, input or call."""


class InvalidModelError(Error, ValueError, InvalidProtobuf):
    """The file is not a well-formed model or bundle."""


class UnsupportedError(Error, NotImplementedError, Fail, InvalidGraph, _status.NotImplemented):
    """Well-formed, but nothing here can run it."""


class FileError(Error, OSError, NoSuchFile):
    """A file could not be read or written."""


class OutOfMemoryError(Error, MemoryError, Fail, RuntimeException):
    """An allocation failed."""


class LimitExceededError(Error, Fail):
    """The model or its inputs are past one of the stated limits."""


class UnavailableError(Error, Fail):
    """A backend's library or a device is missing."""


class BackendError(Error, RuntimeError, Fail, RuntimeException):
    """A backend failed to build or run."""


class CancelledError(Error, concurrent.futures.CancelledError, Fail):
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


# ONNX Runtime tells more causes apart than the status codes do. The first row that fits an error's class and message
# gives the classes that it is as well.
_CAUSES: list[tuple[type[Error], str, tuple[type[Exception], ...]]] = [
    (FileError, "external data", (Fail, RuntimeException)),
    (FileError, re.escape(os.strerror(errno.ENOENT)), ()),
    (FileError, "it is a folder", (InvalidProtobuf,)),
    (FileError, "", (Fail,)),
    (InvalidModelError, "it is empty|it has no graph", (InvalidArgument,)),
    (InvalidModelError, "is not (an )?ONNX|the bundle '", ()),
    (InvalidModelError, "", (InvalidGraph, Fail, InvalidArgument, RuntimeException)),
    (InvalidArgumentError, "is None, but this run reads it", (Fail, RuntimeException, RuntimeError)),
    (InvalidArgumentError, "node '|^cannot load '", (Fail, RuntimeException)),
    (Error, "", (Fail, RuntimeException)),
]


def from_status(code: int, message: str) -> Error:
    own = _BY_CODE.get(code, Error)
    causes = (bases for cls, pattern, bases in _CAUSES if cls is own and re.search(pattern, message))
    return own(message)._also(*next(causes, ()))


def misuse(message: str, *also: type[Exception]) -> InvalidArgumentError:
    """For a mistake that ONNX Runtime's binding finds by itself, and so reports as one of Python's own classes."""
    return InvalidArgumentError(message)._also(*(also or [RuntimeError]))


def refuse_name(name: object) -> NoReturn:
    raise misuse(f"{name!r} cannot name an input or output: a name is text, with no NUL in it", TypeError)
