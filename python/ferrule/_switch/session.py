"""The session of the stand-in module. It is Ferrule's, unless only the installed ONNX Runtime can do what is asked."""

import os
import sys
import warnings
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
_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


def _name_of(model: str | os.PathLike[Any] | bytes) -> str:
    if isinstance(model, str | os.PathLike):
        return os.fsdecode(model)
    return f"a model of {len(model):,} bytes"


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


def _warn(message: str) -> None:
    """Blames the nearest caller outside Ferrule."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        frame, level = frame.f_back, level + 1
    warnings.warn(_log.escaped(message), RuntimeWarning, stacklevel=level)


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


def _needs_onnxruntime(options: object) -> str | None:
    """Why the options of a session or a run are better given to the installed ONNX Runtime, if they are."""
    if real.package is None:
        return None
    if isinstance(options, real.package.SessionOptions | real.package.RunOptions):
        return f"its {type(options).__name__} were made by ONNX Runtime's own class, whose contents cannot be read"
    return options._needs_onnxruntime() if isinstance(options, ferrule.SessionOptions | ferrule.RunOptions) else None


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
        self._arguments = {"path_or_bytes": path_or_bytes, "sess_options": sess_options, **keywords}
        self._providers_given = providers, provider_options
        try:
            if reason := _needs_onnxruntime(sess_options):
                raise _errors.UnsupportedError(reason)
            _check_providers(providers)
            super().__init__(path_or_bytes, sess_options, providers, provider_options, **keywords)
        except _REFUSALS as refusal:
            self._fall_back(refusal)
        else:
            _log_session(path_or_bytes, f"Ferrule ({self._description()})")

    def _description(self) -> str:
        return ", ".join(dict.fromkeys(segment["backend"] for segment in self.report()["segments"]))

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        super().__setstate__(state)
        self._arguments = {"path_or_bytes": state["model"], "sess_options": state["sess_options"]}
        self._providers_given = None, None
        _log_session(state["model"], f"Ferrule ({self._description()})")

    def _fall_back(self, refusal: _errors.Error) -> None:
        """Opens the model in ONNX Runtime, and from then on passes every call there."""
        if not _may_fall_back():
            if real.package is None and isinstance(refusal, _errors.UnsupportedError):
                refusal.add_note("If onnxruntime were installed, this session would go to it.")
            raise refusal
        providers, provider_options = self._providers_given
        try:
            opened = real.call(
                real.package.InferenceSession, providers=providers, provider_options=provider_options, **self._arguments
            )
        except Exception as error:
            if isinstance(refusal, type(error)) and not isinstance(refusal, _errors.UnsupportedError):
                raise refusal from None  # the same verdict, as a class that both packages' handlers catch
            raise
        forwarding.forward(self, _Front, opened)
        model = self._arguments["path_or_bytes"]
        _log_session(model, f"ONNX Runtime: {refusal}")
        _warn(f"{_name_of(model)} runs on ONNX Runtime, not on Ferrule: {refusal}")

    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        try:
            _check_providers(providers)
            super().set_providers(providers, provider_options)
        except _errors.UnsupportedError as refusal:
            self._providers_given = providers, provider_options
            self._fall_back(refusal)

    def _run_with_options(self, output_names: Any, feed: Any, run_options: Any, output_device: Any) -> list[Any]:
        """The extension calls it for run options that it cannot simply follow."""
        if reason := _needs_onnxruntime(run_options):
            self._fall_back(_errors.UnsupportedError(reason))
            return list(real.call(self._real.run, output_names, feed, run_options))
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

    def _fall_back(self, refusal: _errors.Error) -> None:
        """It has, since a binding was made that now asks for it."""

    def get_session_options(self) -> Any:
        return self._arguments["sess_options"] or ferrule.SessionOptions()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        binding = iobinding._for_onnxruntime() if isinstance(iobinding, IOBinding) else iobinding
        real.call(self._real.run_with_iobinding, binding, run_options)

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
