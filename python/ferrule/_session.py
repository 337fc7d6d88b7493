"""InferenceSession. Its `run` is inherited from the extension, so that a call passes through no Python code."""

import contextvars
import json
import numbers
import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Literal, Protocol, Self, get_args

from . import _device, _native, _options, _requests, _values
from ._compat import arguments, environment
from ._compat.providers import Provider
from ._compat.run_options import RunOptions, checked_run_options
from ._compat.session import CompatibleSession
from ._compat.session_options import Override, SessionOptions
from ._device import OutputDevice
from ._errors import InvalidArgumentError
from ._pickling import Origin

_PATH, _BYTES, _OPERATOR, _HOST = range(4)

Feed = Mapping[str, Any]
Strategy = Literal["range", "optimal", "range+optimal"]
Progress = Callable[[int, int, str], object]


class ModelProto(Protocol):
    def SerializeToString(self) -> bytes: ...


class InferenceSession(CompatibleSession):
    """A loaded model, which any number of threads may use at once.

    `path_or_bytes` is an ONNX model or a bundle, as a path, bytes or a ModelProto. The other positional arguments are
    those of `onnxruntime.InferenceSession`. Keywords are Ferrule's options, such as `threads=2`, `backends=["cpu"]` or
    `compile_mode="strict"`; `ferrule help options` lists them.
    """

    _former: tuple["InferenceSession", ...] = ()  # the sessions on the devices that `set_providers` moved it from
    _recording = False

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[Any] | bytes | bytearray | memoryview | ModelProto,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        began_ns = time.time_ns()
        keywords = arguments.options_in(options, sess_options, providers) if self._strict else {}
        options = arguments.translate(sess_options, providers, provider_options, self._is_strict()) | keywords
        overrides = sess_options._overrides() if sess_options else ()
        if isinstance(path_or_bytes, str | os.PathLike):
            self._load(_PATH, _options.encode(path_or_bytes), options, overrides)
            self._model_path = os.fspath(path_or_bytes)
        elif isinstance(path_or_bytes, bytes | bytearray | memoryview):
            self._load(_BYTES, path_or_bytes, options, overrides)
            self._model_bytes = None if self._is_strict() else bytes(path_or_bytes)
        elif hasattr(path_or_bytes, "SerializeToString"):
            self._load(_BYTES, path_or_bytes.SerializeToString(), options, overrides)
        else:
            error = InvalidArgumentError(
                f"a model is a path, bytes or a ModelProto, not {type(path_or_bytes).__name__}"
            )
            raise error if self._is_strict() else error._also(TypeError)
        self._take_session_options(sess_options, began_ns)

    @classmethod
    def _of(cls, kind: int, source: bytes, options: Mapping[str, Any], *host: Any) -> Self:
        """A session of an operator's description, or of a host's graph and the index of a group."""
        session = cls.__new__(cls)
        session._load(kind, source, options, (), *host)
        return session

    @classmethod
    def _of_generator(cls, generator: _native.Generator, pairs: list[tuple[bytes, bytes]], *, encoder: bool) -> Self:
        """The session of a generator's decoder or encoder, which keeps that generator alive."""
        session = cls.__new__(cls)
        generator.lend(session, encoder)
        session._origin = Origin.note(None, pairs)
        session._note_ports()
        return session

    def _load(
        self,
        kind: int,
        source: bytes | bytearray | memoryview,
        options: Mapping[str, Any],
        overrides: tuple[Override, ...],
        *host: Any,
    ) -> None:
        pairs = _options.to_pairs(_options.with_current_device(options))
        # With overrides the file alone is not the model, so the session pickles as a bundle.
        self._origin = Origin.note(bytes(source) if kind == _PATH and not overrides else None, pairs)
        self._open(kind, source, pairs, overrides, *host)
        self._note_ports()
        if environment.settings.seed is not None:
            self._set_seed(environment.settings.seed)

    def _reopen(self, model: str | bytes, options: Mapping[str, Any]) -> None:
        """Opens a model with these options alone, in a context of its own where no `ferrule.device` block applies."""
        kind, source = (_PATH, _options.encode(model)) if isinstance(model, str) else (_BYTES, model)
        contextvars.Context().run(self._load, kind, source, options, ())

    def _move_to(self, device: str) -> None:
        twin = InferenceSession.__new__(InferenceSession)
        twin._reopen(self._origin.model(self.save), self._origin.portable_options() | {"device": device})
        twin.set_choices(self._choices_made())
        self._swap(twin)
        self._origin = twin._origin
        twin.trim()
        self._former = (*self._former, twin)  # other threads may still be using what it now holds

    def __getstate__(self) -> dict[str, Any]:
        """A session pickles as its options, its choices and its file's path, or a bundle if it has no such file."""
        model, options = self._origin.model(self.save), self._origin.portable_options()
        choices, sess_options = self._choices_made(), self._sess_options._without_calls()
        return {"model": model, "options": options, "sess_options": sess_options, "choices": choices}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self._reopen(state["model"], state["options"])
        self._sess_options = state["sess_options"]
        self._model_path = state["model"] if isinstance(state["model"], str) else None
        if "choices" in state:  # an earlier release's pickle has none
            self.set_choices(state["choices"])

    def _choices_made(self) -> dict[str, Any]:
        """As `choices`, without the layers that have none."""
        choices = self.choices()
        return choices | {"layers": {name: choice for name, choice in choices["layers"].items() if choice}}

    # ---- Running ----

    def _prepare_run(
        self, output_names: Sequence[str] | None, feed: Feed, output_device: OutputDevice = None
    ) -> _requests.Run:
        names = () if output_names is None else _values.output_names(output_names)
        for name in names:
            if name not in self._output_names:
                known = ", ".join(map(repr, self._output_names))
                raise InvalidArgumentError(f"the model has no output {name!r}; its outputs are {known}")
        run = _requests.Run(self, self._convert_feed(feed), names or self._output_names)
        if names:
            run.request.select_outputs(tuple(names))
        _device.place_outputs(run.request, names or self._output_names, output_device)
        return run

    def to_device(self, tensor: Any, device: str) -> Any:
        """A copy of an array or of a GPU's tensor: a DeviceTensor, or an array if the device uses the host's memory."""
        source = _device.borrow(self, tensor) or _values.to_value(tensor, "", _values.UNDEFINED)
        return _native.copy_tensor(source, self, device)

    def submit(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feed,
        run_options: RunOptions | None = None,
        *,
        output_device: OutputDevice = None,
    ) -> Future[list[Any]]:
        """Starts a run and returns at once. The arrays are not copied, so leave them alone until it is done.

        Cancelling the future stops the run. Callbacks of all futures share one thread, so they must not block.
        """
        run = self._prepare_run(output_names, input_feed, output_device)
        request, profile = run.request, self._profile
        if run_options is not None:
            checked_run_options(run_options)
        finish = profile and profile.begin_run(request)
        future = _requests.start(run)
        if finish:
            future.add_done_callback(lambda _: finish())
        if run_options is not None:
            run_options._watch(request)
            future.add_done_callback(lambda _: run_options._forget(request))
        return future

    def _run_with_options(
        self,
        output_names: Sequence[str] | None,
        feed: Feed,
        run_options: RunOptions | None,
        output_device: OutputDevice,
    ) -> list[Any]:
        run = self._prepare_run(output_names, feed, output_device)
        self._complete(run.request, run_options)
        return run.results()

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feed,
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """As in onnxruntime: calls `callback(outputs, user_data, error)` when done, where `error` is "" on success."""

        def deliver(future: Future[list[Any]]) -> None:
            error = "the run was cancelled" if future.cancelled() else str(future.exception() or "")
            callback([] if error else future.result(), user_data, error)

        self.submit(output_names, input_feed, run_options).add_done_callback(deliver)

    def trace(self, input_feed: Feed, output_names: Sequence[str] | None = None) -> list[dict[str, Any]]:
        """Runs once, and returns each step's segment, backend, name, kind, start_ns, duration_ns, flops and bytes."""
        run = self._prepare_run(output_names, input_feed)
        run.request.start_tracing()
        run.request.run()
        return list(json.loads(run.request.trace()))

    def verify(self, input_feed: Feed, tolerance: float | None = 1e-4) -> dict[str, Any]:
        """Runs each segment beside `reference`. "first_difference" names the first that is further off, or is None.

        A `tolerance` of None takes one that suits the session's lowest precision.
        """
        return dict(json.loads(self._verify(input_feed, self._tolerance() if tolerance is None else tolerance)))

    # ---- What runs where ----

    def report(self, *, dry_run: bool = False) -> dict[str, Any]:
        """The segments, and each refusal with its reason. `dry_run` first tries each conversion, keeping no engine."""
        if dry_run:
            self._dry_run()
        return dict(json.loads(self._report()))

    def summary(self, *, dry_run: bool = False) -> str:
        """The report, laid out for reading."""
        if dry_run:
            self._dry_run()
        return self._summary()

    def refusal(self, backend: str, node: str) -> str | None:
        """Why the backend cannot run the node of this name, or None if it can."""
        return self._supports(backend, node)

    def stats(self) -> dict[str, Any]:
        """Runs, hits, misses, compiles and so on, in total and under "segments"; and latency percentiles."""
        return dict(json.loads(self._stats()))

    # ---- Engines, profiles and bundles ----

    def wait(self) -> None:
        """Returns when background compiles and cache writes are done."""
        self._wait()

    def trim(self, keep_bytes: int = 0) -> None:
        """Frees idle scratch memory, then idle engines, until at most `keep_bytes` remain."""
        if keep_bytes < 0:
            raise InvalidArgumentError(f"keep_bytes cannot be negative, and is {keep_bytes}")
        self._trim(keep_bytes)

    def record(self, on: bool = True) -> None:
        """While this is on, each segment notes the shapes that it sees, for `build`."""
        self._record(on)
        self._recording = on

    def build(
        self,
        feeds: Iterable[Feed] | Feed = (),
        strategy: Strategy = "range+optimal",
        *,
        max_error: float | None = None,
        progress: Progress | bool | None = None,
    ) -> dict[str, Any] | None:
        """Runs and records `feeds`, turns all that was recorded into profiles, and compiles an engine for each.

        With `max_error`, it first chooses each layer's precision, to be as fast as possible with the relative error of
        every float output within that on the feeds. Without it, layers in int8 are calibrated from them. In either
        case it returns what it found, and if that step fails or is interrupted the session stays as it was.

        `progress(done, total, what)` is called in percent for that step, and then as engines are built. By default, a
        terminal shows the progress and then the table of choices.
        """
        if strategy not in get_args(Strategy):
            raise InvalidArgumentError(f"unknown strategy {strategy!r}; there are {', '.join(get_args(Strategy))}")
        if max_error is not None and (isinstance(max_error, bool) or not isinstance(max_error, numbers.Real)):
            raise InvalidArgumentError(f"max_error is a number, such as 0.01 for 1%, not {max_error!r}")
        if progress is None:
            progress = sys.stderr is not None and sys.stderr.isatty()
        callback = None if isinstance(progress, bool) else progress
        samples = [feeds] if isinstance(feeds, Mapping) else feeds
        report = summary = None
        self._record(True)
        try:
            if max_error is not None or self._takes_calibration():
                report, summary = self._calibrate(samples, max_error, _print_stage if progress is True else callback)
            else:
                for feed in samples:
                    self.run(None, feed)
        finally:
            self._record(self._recording)
        self._build(strategy, _print_progress if progress is True else callback)
        found = dict(json.loads(report)) if report else None
        if not found or not found["samples"]["given"]:
            return None
        if progress is True:
            print(summary, end="", file=sys.stderr, flush=True)
        return found

    def profiles(self) -> dict[str, Any]:
        """The segments' profiles, as JSON data that another session's `set_profiles` takes."""
        return dict(json.loads(self._profiles()))

    def set_profiles(self, profiles: Mapping[str, Any] | str) -> None:
        """Takes what `profiles` gave, or {"inputs": {name: {"min": shape, "opt": shape, "max": shape}}}."""
        self._set_profiles(_encode_json(profiles))

    def choices(self) -> dict[str, Any]:
        """Each layer's precision and the calibration, as JSON data that another session's `set_choices` takes."""
        return dict(json.loads(self._choices()))

    def set_choices(self, choices: Mapping[str, Any] | str) -> None:
        """Takes what `choices` gave, or {"layers": {name: precision}}. Other layers get the option `precision`."""
        self._set_choices(_encode_json(choices))

    def save(self, path: str | os.PathLike[Any]) -> None:
        """Writes the model, its profiles and its engines as one bundle, which InferenceSession also opens."""
        self._save(_options.encode(path))


def _encode_json(data: Mapping[str, Any] | str) -> bytes:
    """In UTF-8 whatever the locale is. A name that was not valid UTF-8 gets its own bytes back."""
    text = data if isinstance(data, str) else _values.to_json(data, ensure_ascii=False)
    return _options.encode(text.encode(errors="surrogateescape"))


def _print_progress(done: int, total: int, _what: str) -> None:
    print(f"\rferrule: built {done} of {total} engines", end="\n" if done == total else "", file=sys.stderr, flush=True)


def _print_stage(done: int, total: int, what: str) -> None:
    print(f"\rferrule: {done:3}% {what:<32}", end="\n" if done == total else "", file=sys.stderr, flush=True)
