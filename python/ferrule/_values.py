"""Conversions between Python's values and the library's, for all that the extension does not take as it is."""

import functools
import importlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from . import _native
from ._errors import InvalidArgumentError, UnsupportedError, misuse

Array = np.ndarray[Any, np.dtype[Any]]

UNDEFINED, STRING = 0, 8
_SEQUENCE, _MAP, _OPTIONAL = 1, 2, 3
_FIRST_ML_DTYPE = 16  # bfloat16; NumPy itself has every type before it
_CODES = {name: code for code in range(1, 64) if (name := _native.dtype_name(code))}
_ONNX_SPELLINGS = {"float": "float32", "double": "float64"}
_NARROW_BITS = {
    "float6_e2m3fn": 6,
    "float6_e3m2fn": 6,
    "int4": 4,
    "uint4": 4,
    "float4_e2m1fn": 4,
    "int2": 2,
    "uint2": 2,
}


def is_numpys_own(code: int) -> bool:
    """Whether it is a type of numbers that NumPy has without ml_dtypes."""
    return UNDEFINED < code < _FIRST_ML_DTYPE and code != STRING


@functools.cache
def numpy_dtype(code: int) -> np.dtype[Any]:
    name = _native.dtype_name(code) or "unknown"
    if code < _FIRST_ML_DTYPE:
        return np.dtype(name)
    try:
        dtype: np.dtype[Any] = np.dtype(getattr(importlib.import_module("ml_dtypes"), name))
    except (ImportError, AttributeError):
        raise UnsupportedError(f"NumPy has no {name} of its own: pip install --upgrade ml_dtypes") from None
    return dtype


_NUMPYS_OWN = {numpy_dtype(code): code for code in _CODES.values() if is_numpys_own(code)}
for _dtype, _code in _NUMPYS_OWN.items():
    _native.register_dtype(_code, _dtype)
_native.register_dtype(STRING, np.dtype(object))


def view(array: object) -> _native.Value | None:
    """A tensor over the memory of a dense, aligned array of one of NumPy's own types, or None for anything else."""
    if type(array) is not np.ndarray or not (code := _NUMPYS_OWN.get(array.dtype)):
        return None
    return _native.make_tensor(array, code)


@functools.lru_cache(256)
def name_of(dtype: np.dtype[Any]) -> str:
    """NumPy takes microseconds to work a name out."""
    return "string" if dtype.kind in "OSUT" else dtype.name


def code_of(dtype: np.dtype[Any]) -> int:
    """ONNX's number for the type, or UNDEFINED."""
    return _CODES.get(name_of(dtype), UNDEFINED)


@functools.cache
def narrow_bits(code: int) -> int | None:
    """The bits of an element, if they are fewer than eight."""
    return _NARROW_BITS.get(_native.dtype_name(code) or "")


def feed_dict(feed: object) -> dict[str, Any]:
    if not isinstance(feed, Mapping):
        raise misuse(f"a feed is a dict from input names to values, not {_describe(feed)}", AttributeError)
    return dict(feed)


def output_names(names: object) -> tuple[str, ...]:
    if isinstance(names, str | Mapping) or not isinstance(names, Iterable):
        raise misuse(f"output_names is a list of names, or None for all, not {_describe(names)}", TypeError)
    return tuple(names)


def to_value(value: Any, onnx_type: str, code: int) -> _native.Value:
    """`onnx_type` is such as "seq(tensor(float))", and `code` is the element type of its innermost tensors."""
    kind, _, inner = onnx_type.removesuffix(")").partition("(")
    if kind == "optional":
        return _native.make_container(_OPTIONAL, () if value is None else (to_value(value, inner, code),))
    if kind == "seq":
        if not isinstance(value, list | tuple):
            raise InvalidArgumentError(f"expected a list for {onnx_type}, got {_describe(value)}")
        of_tensors = inner.startswith("tensor")
        items = [(view(item) if of_tensors else None) or to_value(item, inner, code) for item in value]
        return _native.make_container(_SEQUENCE, tuple(items))
    if kind == "map":
        if not isinstance(value, Mapping):
            raise InvalidArgumentError(f"expected a dict for {onnx_type}, got {_describe(value)}")
        key_type = inner.partition(",")[0]
        keys = _tensor(list(value), _CODES.get(_ONNX_SPELLINGS.get(key_type, key_type), UNDEFINED))
        return _native.make_container(_MAP, (keys, _tensor(list(value.values()), code)))
    return _tensor(value, code)


def _describe(value: object) -> str:
    return "None" if value is None else f"a value of type {type(value).__name__}"


def _tensor(value: Any, declared: int) -> _native.Value:
    if value is None or isinstance(value, Mapping):
        raise InvalidArgumentError(f"expected an array, got {_describe(value)}")
    array = _as_array(value, declared)
    name = name_of(array.dtype)
    if name == "string":
        return _strings(array)
    if name not in _CODES:
        raise InvalidArgumentError(f"ONNX has no tensors of {name}")
    code = _CODES[name]
    if code >= _FIRST_ML_DTYPE:
        _native.register_dtype(code, numpy_dtype(code))
    if name in _NARROW_BITS:
        array = np.asarray(array.view(np.uint8) & np.uint8((1 << _NARROW_BITS[name]) - 1))
    tensor = _native.make_tensor(array, code) if array.dtype.isnative else None
    tensor = tensor or _native.make_tensor(array.astype(array.dtype.newbyteorder("="), order="C"), code)
    assert tensor is not None
    return tensor


def _strings(array: Array) -> _native.Value:
    # A view gives NumPy's one dtype of objects also to an array that has its own, as after unpickling.
    objects = np.asarray(array, dtype=object, order="C").view(np.dtype(object))
    tensor = _native.make_strings(objects)
    if tensor is None:  # lone surrogates, or an item to complain about
        tensor = _native.make_strings(np.array([_encode(item) for item in objects.flat], object).reshape(array.shape))
    assert tensor is not None
    return tensor


def _as_array(value: Any, declared: int) -> Array:
    """Python's own numbers and lists have no element type, so they take the one that the model declares."""
    untyped = type(value) in (list, tuple, bool, int, float, complex, str, bytes)
    try:
        array = np.asarray(value, dtype=object if untyped and declared == STRING else None)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgumentError(f"{_describe(value)} cannot be read as an array: {error}") from error
    if not untyped or declared in (UNDEFINED, STRING) or array.dtype.kind not in "biufc":
        return array
    dtype = numpy_dtype(declared)
    if dtype == array.dtype or not ("int" in name_of(dtype) or dtype.kind == "b"):
        return array.astype(dtype, copy=False)
    with np.errstate(invalid="ignore"):
        converted = array.astype(dtype)
    changed = converted != array
    if changed.any():
        raise InvalidArgumentError(f"{array[changed].flat[0]} is not a value of {dtype.name}")
    return converted


def _encode(item: object) -> bytes:
    if isinstance(item, bytes):
        return item
    if not isinstance(item, str):
        raise InvalidArgumentError(f"expected an array of numbers or of strings, but it holds {_describe(item)}")
    try:
        return item.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(f"{item!r} is not valid Unicode") from error


def to_json(data: object, *, ensure_ascii: bool = True) -> str:
    """JSON text, in which NumPy's numbers and arrays are numbers and lists."""

    def plain(item: object) -> object:
        if isinstance(item, np.ndarray | np.generic):
            return item.tolist()
        raise InvalidArgumentError(f"expected numbers, strings, lists and dicts, got {_describe(item)}")

    return json.dumps(data, default=plain, ensure_ascii=ensure_ascii)
