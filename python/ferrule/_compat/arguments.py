"""The arguments of onnxruntime.InferenceSession, as Ferrule's options."""

import difflib
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from .. import _log, _options
from .._errors import CancelledError, InvalidArgumentError, UnsupportedError, misuse
from .._status import ModelLoadCanceled
from . import environment, providers
from .providers import Provider, ProviderOptions
from .session_options import SessionOptions

# ONNX Runtime's own keywords, and the names that programs get wrong without its noticing.
_KEYWORDS = ("disabled_optimizers", "enable_fallback", "read_config_from_model")
_ARGUMENTS = ("sess_options", "session_options", "providers", "provider_options", "execution_providers")
_FLUSH_ENTRY = "session.set_denormal_as_zero"
_MOST_THREADS = 256  # that the option takes; a program may ask for one on each CPU of a larger machine


def stands_for_onnxruntime() -> bool:
    return sys.modules.get("onnxruntime") is sys.modules["ferrule"]


def _resembles(keyword: str, names: Sequence[str]) -> bool:
    return bool(difflib.get_close_matches(keyword, names, cutoff=0.8))


def options_in(keywords: Mapping[str, Any], sess_options: object, providers: object) -> dict[str, Any]:
    """Drops the stray keywords of a call that was written for ONNX Runtime, which ignores them.

    What looks like a misspelt option of Ferrule's stays, and so becomes an error that suggests the right name.
    """
    if not keywords:
        return {}
    unknown = [name for name in keywords if not _options.is_option(name)]
    theirs = {name for name in unknown if name in _KEYWORDS or _resembles(name, _ARGUMENTS)}
    is_for_onnxruntime = bool(theirs) or sess_options is not None or providers is not None or stands_for_onnxruntime()

    def is_stray(name: str, value: object) -> bool:
        if name in theirs:
            return True
        if _options.is_option(name) or isinstance(value, Mapping):  # a dict holds a backend's settings
            return False
        return is_for_onnxruntime and not _resembles(name, _options.option_names())

    return {name: value for name, value in keywords.items() if value is not None and not is_stray(name, value)}


def translate(
    sess_options: SessionOptions | None,
    given: Sequence[Provider] | None,
    provider_options: ProviderOptions | None,
    is_strict: bool,
) -> dict[str, Any]:
    """The options that the arguments come to. What is left undone gets a warning."""
    options = {} if sess_options is None else _translate_session_options(sess_options)
    if sess_options and not given:
        given, provider_options = sess_options._providers(), None
    try:
        chosen, messages = providers.choose(given, provider_options) if given else ({}, [])
    except InvalidArgumentError as error:
        if is_strict:
            raise
        chosen, messages = {}, [f"{error}; as in ONNX Runtime, the session runs on the CPU"]
    if not is_strict and "threads" in options:
        options["threads"] = min(options["threads"], _MOST_THREADS)
    if sess_options and (setting := sess_options._unwritten_file()):
        messages.append(f"{setting} writes no file here: use session.save()")
    for message in messages:
        _log.warn(message)
    return options | chosen


def _translate_session_options(given: object) -> dict[str, Any]:
    if not isinstance(given, SessionOptions):
        # ONNX Runtime's own class does not tell whether it holds initializers, so taking it could change the answer.
        raise misuse(
            "the second argument takes ferrule.SessionOptions, which has the fields of onnxruntime.SessionOptions; "
            "Ferrule's own options are keywords",
            TypeError,
        )
    if refusal := given._refusal():
        raise UnsupportedError(refusal)
    if given._is_cancelled():
        raise CancelledError("the session was not opened, because its options cancel loading")._also(ModelLoadCanceled)
    options: dict[str, Any] = {}
    if given._entries.get(_FLUSH_ENTRY) == "1":
        options["flush_subnormals"] = True
    threads = given.intra_op_num_threads if given.use_per_session_threads else environment.settings.threads
    if threads > 0:
        options["threads"] = threads
    if given.use_deterministic_compute:
        options["compile_mode"] = "strict"  # a stand-in may round differently from the engine that follows it
    return options
