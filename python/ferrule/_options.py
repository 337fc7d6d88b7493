"""Keyword arguments as the library's options, and the queries that need no session."""

import contextlib
import contextvars
import functools
import itertools
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from . import _log, _native
from ._errors import InvalidArgumentError

_PAIR_OPTIONS = {"placement", "batch_axes"}  # any other dict holds one backend's settings
_WHEEL_FOLDERS = {"openvino": "openvino/libs", "onnxruntime": "onnxruntime/capi", "cuda": "nvidia"}
_current_device: contextvars.ContextVar[str | None] = contextvars.ContextVar("device", default=None)


@contextlib.contextmanager
def device(name: str) -> Iterator[None]:
    """Sessions opened in this block, in this thread or task, run on the device unless they name their own."""
    token = _current_device.set(name)
    try:
        yield
    finally:
        _current_device.reset(token)


def with_current_device(options: Mapping[str, Any]) -> dict[str, Any]:
    return {**options, "device": _current_device.get() if options.get("device") is None else options["device"]}


@functools.cache
def wheel_libraries() -> dict[str, str]:
    """Where each vendor's shared libraries are, if its wheels are installed. Nothing is imported."""
    libraries = {}
    for backend, path in _WHEEL_FOLDERS.items():
        found = (Path(entry, path).absolute() for entry in sys.path if isinstance(entry, str))
        if folders := [str(folder) for folder in dict.fromkeys(found) if os.path.isdir(folder)]:
            # NVIDIA's libraries come in many wheels, which may be installed in different places.
            libraries[backend] = os.pathsep.join(folders) if backend == "cuda" else folders[0]
    return libraries


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, str | bytes | os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        return ",".join(f"{key}={_text(item)}" for key, item in value.items())
    if isinstance(value, Iterable):
        return ",".join(map(_text, value))
    return str(value)


def encode(text: str | bytes | os.PathLike[Any]) -> bytes:
    encoded = os.fsencode(text)
    if b"\0" in encoded:
        raise InvalidArgumentError(f"{text!r} has a NUL in it")
    return encoded


@functools.cache
def option_names() -> tuple[str, ...]:
    return tuple(row[0] for row in itertools.takewhile(bool, map(_native.option_at, itertools.count())) if row)


def is_option(name: str) -> bool:
    """A name with a dot is that of a backend's setting."""
    return name in option_names() or "." in name


def to_pairs(options: Mapping[str, Any]) -> list[tuple[bytes, bytes]]:
    """What the extension takes as options: those given, and the folders of vendors' wheels."""
    _log.follow_logger_level()
    libraries = {
        f"{backend}.library": folder
        for backend, folder in wheel_libraries().items()
        if f"FERRULE_{backend.upper()}_LIBRARY" not in os.environ
    }
    return list(dict(given_pairs(libraries) + given_pairs(options)).items())


def given_pairs(options: Mapping[str, Any]) -> list[tuple[bytes, bytes]]:
    """The options as names and text. None leaves an option to the environment or its default."""
    flat: dict[str, Any] = {}
    for name, value in options.items():
        if isinstance(value, Mapping) and name not in _PAIR_OPTIONS:
            flat |= {f"{name}.{key}": item for key, item in value.items() if item is not None}
        elif value is not None:
            flat[name] = value
    return [(encode(name), encode(_text(value))) for name, value in flat.items()]


def devices(**options: Any) -> list[dict[str, Any]]:
    """Every device, as {"name", "backend", "available", and "description" or the "reason" why it is unavailable}."""
    return list(json.loads(_native.devices(to_pairs(options))))


def available_backends(backends: Iterable[str], *, start_drivers: bool) -> set[str]:
    """Those that can be used. Starting NVIDIA's driver takes CUDA from every child of a later fork, so without
    `start_drivers` it is enough that the driver is installed."""
    listed = devices(backends=backends, cuda={"start_driver": start_drivers})
    return {each["backend"] for each in listed if each["available"]}


def installed_backends(backends: Iterable[str]) -> frozenset[str]:
    """A quick `available_backends` for listing. It starts no driver, and trusts OpenVINO's wheel without loading it."""
    return _installed(tuple((name, os.environ.get(f"FERRULE_{name.upper()}_LIBRARY")) for name in backends))


@functools.cache
def _installed(libraries: tuple[tuple[str, str | None], ...]) -> frozenset[str]:
    trusted = {name for name, named in libraries if name == "openvino" and named is None and name in wheel_libraries()}
    asked = [name for name, _ in libraries if name not in trusted]
    return frozenset(trusted | available_backends(asked, start_drivers=False))


def operators(**options: Any) -> list[dict[str, Any]]:
    """What each backend declares that it can run, a row for each converter's operator. `backends=` narrows it."""
    return list(json.loads(_native.operators(to_pairs(options))))
