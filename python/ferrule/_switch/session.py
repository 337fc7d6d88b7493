"""The session of the stand-in module. It is Ferrule's, unless only the installed ONNX Runtime can do what is asked."""

import copy
import logging
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NoReturn

import ferrule

from .. import _errors, _log
from .._compat.providers import CPU_PROVIDER, FERRULE_PROVIDER, Provider
from .._install import FALLBACK_VARIABLE, LOG_VARIABLE, STANDARD_ERROR
from .._startup._ferrule_switch import is_on
from . import forwarding, real
from .values import IOBinding

Providers = Sequence[Provider] | None
ProviderOptions = Sequence[Mapping[str, Any]] | None

# Ferrule's verdicts on a model. Any other error is about the caller's options or the machine, and is raised.
_REFUSALS = (_errors.UnsupportedError, _errors.InvalidModelError, _errors.FileError, _errors.LimitExceededError)
_run = ferrule.InferenceSession.run


def _name_of(model: str | os.PathLike[Any] | bytes) -> str:
    if isinstance(model, str | os.PathLike):
        return os.fsdecode(model)
    return f"a model of {len(model):,} bytes"


def _is_logged() -> bool:
    return bool(os.environ.get(LOG_VARIABLE)) or _log.logger.isEnabledFor(logging.INFO)


def _log_session(model: Any, where: str) -> None:
    line = _log.escaped(f"{_name_of(model)} runs on {where}")
    _log.logger.info("%s", line)
    if not (target := os.environ.get(LOG_VARIABLE)):
        return
    data = f"ferrule[{os.getpid()}]: {line}\n".encode()  # written at once, so that processes do not mix their lines
    try:
        with open(2 if target == STANDARD_ERROR else target, "ab", 0, closefd=target != STANDARD_ERROR) as file:
            file.write(data)
    except OSError as error:
        _log.logger.warning("cannot write to %s: %s", target, error.strerror)


def _may_fall_back() -> bool:
    return real.package is not None and is_on(FALLBACK_VARIABLE, default=True)


def _check_providers(providers: Providers) -> None:
    """Refuses if ONNX Runtime would give the model to a provider for which Ferrule has no backend."""
    if real.package is None:
        return
    for provider in [providers] if isinstance(providers, str) else providers or ():
        name = provider if isinstance(provider, str) else provider[0]
        if name in (CPU_PROVIDER, FERRULE_PROVIDER):
            return
        if name in real.available_providers():
            if name not in ferrule.get_available_providers():
                raise _errors.UnsupportedError(f"Ferrule has no backend for {name}")
            return


def _check_options(options: object) -> None:
    """Refuses the options of a session or a run that the installed ONNX Runtime would honour more fully."""
    if options is None or real.package is None:
        return
    if isinstance(options, ferrule.SessionOptions | ferrule.RunOptions):
        if reason := options._needs_onnxruntime():
            raise _errors.UnsupportedError(reason)
    elif isinstance(options, real.package.SessionOptions | real.package.RunOptions):
        name = type(options).__name__
        raise _errors.UnsupportedError(f"its {name} are of ONNX Runtime's own class, whose contents cannot be read")


class InferenceSession(ferrule.InferenceSession):
    """`onnxruntime.InferenceSession` under `ferrule.install()`. `runtime` says what runs it."""

    runtime: Literal["ferrule", "onnxruntime"] = "ferrule"
    _strict = False
    _real: Any

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        **keywords: Any,
    ) -> None:
        if hasattr(path_or_bytes, "SerializeToString"):
            path_or_bytes = path_or_bytes.SerializeToString()
        elif isinstance(path_or_bytes, bytearray | memoryview):
            path_or_bytes = bytes(path_or_bytes)
        self._note_arguments(path_or_bytes, sess_options, providers, provider_options, keywords)
        try:
            _check_options(sess_options)
            _check_providers(providers)
            super().__init__(path_or_bytes, sess_options, providers, provider_options, **keywords)
        except _REFUSALS as refusal:
            self._open_in_onnxruntime(path_or_bytes, refusal)
        else:
            self._log_opened()

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        super().__setstate__(state)
        self._note_arguments(state["model"], state["sess_options"], None, None, {})
        self._log_opened()

    def _note_arguments(
        self, model: Any, options: Any, providers: Providers, settings: ProviderOptions, keywords: dict[str, Any]
    ) -> None:
        """Keeps what ONNX Runtime would need. The options are copied, since a program may go on to change them."""
        options = copy.copy(options) if isinstance(options, ferrule.SessionOptions) else options
        self._given_model = model
        self._given = {"sess_options": options, "providers": providers, "provider_options": settings, **keywords}
        self._falling_back = threading.RLock()

    def _log_opened(self) -> None:
        if _is_logged():
            backends = dict.fromkeys(segment["backend"] for segment in self.report()["segments"])
            _log_session(self._given_model, f"Ferrule ({', '.join(backends)})" if backends else "Ferrule")

    # ---- Falling back ----

    def _open_in_onnxruntime(self, model: Any, refusal: _errors.Error) -> None:
        """From here on, every call goes there."""
        if not _may_fall_back():
            if real.package is None and isinstance(refusal, _errors.UnsupportedError):
                refusal.add_note("If onnxruntime were installed, this session would go to it.")
            raise refusal
        try:
            opened = real.call(real.package.InferenceSession, model, **self._given)
        except Exception as error:
            if isinstance(refusal, type(error)) and not isinstance(refusal, _errors.UnsupportedError):
                raise refusal from None  # the same verdict, as a class that both packages' handlers catch
            raise
        forwarding.forward(self, _Front, opened)
        _log_session(self._given_model, f"ONNX Runtime: {refusal}")
        _log.warn(f"{_name_of(self._given_model)} runs on ONNX Runtime, not on Ferrule: {refusal}", RuntimeWarning)

    def _fall_back(self, refusal: _errors.Error) -> None:
        """For a session that is open already. Its path may have come to name another file, or none."""
        with self._falling_back:
            if self.runtime == "onnxruntime":
                return
            model = self._given_model if isinstance(self._given_model, bytes) else self._origin.unchanged_path()
            if model is None:
                raise refusal
            self._open_in_onnxruntime(model, refusal)

    def run(self, output_names: Any, input_feed: Any, run_options: Any = None, **keywords: Any) -> list[Any]:
        try:
            return _run(self, output_names, input_feed, run_options, **keywords)
        except _errors.UnsupportedError as refusal:
            self._fall_back(refusal)
        return list(real.call(self._real.run, output_names, input_feed, run_options))

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        if self.runtime == "ferrule":
            try:
                _check_options(run_options)
                return super().run_with_iobinding(iobinding, run_options)
            except _errors.UnsupportedError as refusal:
                self._fall_back(refusal)
        binding = iobinding._for_onnxruntime() if isinstance(iobinding, IOBinding) else iobinding
        real.call(self._real.run_with_iobinding, binding, run_options)

    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        self._given |= {"providers": providers, "provider_options": provider_options}
        try:
            _check_providers(providers)
            super().set_providers(providers, provider_options)
        except _errors.UnsupportedError as refusal:
            self._fall_back(refusal)

    # ---- The real package's objects, given to a session on Ferrule ----

    def _run_with_options(self, output_names: Any, feed: Any, run_options: Any, output_device: Any) -> list[Any]:
        """The extension calls it for run options that it cannot simply follow."""
        _check_options(run_options)
        return super()._run_with_options(output_names, feed, run_options, output_device)

    def _convert_input(self, name: str, value: Any) -> Any:
        is_real = real.package is not None and isinstance(value, real.package.OrtValue)
        return super()._convert_input(name, value.numpy() if is_real else value)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)


@forwarding.front
class _Front(InferenceSession):
    """A session that has gone to ONNX Runtime."""

    runtime = "onnxruntime"

    io_binding = InferenceSession.io_binding
    run_with_iobinding = InferenceSession.run_with_iobinding

    def get_session_options(self) -> Any:
        return self._given["sess_options"] or ferrule.SessionOptions()

    def run_async(
        self, output_names: Any, input_feed: Any, callback: Any, user_data: Any, run_options: Any = None
    ) -> None:
        link = real.LinkedRunOptions(run_options)

        def deliver(*results: Any) -> None:  # which keeps the link alive, as ONNX Runtime does not
            link.close()
            callback(*results)

        self._real.run_async(output_names, real.to_real(input_feed), deliver, user_data, link.theirs)

    def __getstate__(self) -> NoReturn:
        raise TypeError("cannot pickle a session that runs on ONNX Runtime")
