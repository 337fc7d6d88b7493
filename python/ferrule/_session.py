"""InferenceSession. Its `run` is inherited from the extension, so that a call passes through no Python code."""

import contextvars
import json
import numbers
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Literal, Protocol, Self, get_args

from . import _compat, _device, _native, _options, _requests, _values
from ._binding import IOBinding, OrtValue
from ._compat import ModelMetadata, NodeArg, Provider, RunOptions, SessionOptions
from ._device import OutputDevice
from ._errors import InvalidArgumentError, UnsupportedError
from ._pickling import Origin

_PATH, _BYTES, _OPERATOR, _HOST = range(4)
_INPUTS, _DEFAULT_INPUTS, _OUTPUTS = range(3)

Feed = Mapping[str, Any]
Strategy = Literal["range", "optimal", "range+optimal"]
Progress = Callable[[int, int, str], object]


class ModelProto(Protocol):
    def SerializeToString(self) -> bytes: ...


class InferenceSession(_native.Session):
    """A loaded model, which any number of threads may use at once.

    `path_or_bytes` is an ONNX model or a bundle, as a path, bytes or a ModelProto. The other positional arguments are
    those of `onnxruntime.InferenceSession`. Keywords are Ferrule's options, such as `threads=2`, `backends=["cpu"]` or
    `compile_mode="strict"`; `ferrule help options` lists them.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[Any] | bytes | bytearray | memoryview | ModelProto,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        given = {k: v for k, v in options.items() if v is not None and k not in _compat.IGNORED_KEYWORDS}
        options = _compat.translate(sess_options, providers, provider_options) | given
        if isinstance(path_or_bytes, str | os.PathLike):
            self._load(_PATH, _options.encode(path_or_bytes), options)
        elif isinstance(path_or_bytes, bytes | bytearray | memoryview):
            self._load(_BYTES, path_or_bytes, options)
        elif hasattr(path_or_bytes, "SerializeToString"):
            self._load(_BYTES, path_or_bytes.SerializeToString(), options)
        else:
            raise InvalidArgumentError(f"a model is a path, bytes or a ModelProto, not {type(path_or_bytes).__name__}")
        self._session_options = sess_options or SessionOptions()

    @classmethod
    def _of(cls, kind: int, source: bytes, options: Mapping[str, Any], *host: Any) -> Self:
        """A session of an operator's description, or of a host's graph and the index of a group."""
        session = cls.__new__(cls)
        session._load(kind, source, options, *host)
        session._session_options = SessionOptions()
        return session

    @classmethod
    def _of_generator(cls, generator: _native.Generator, pairs: list[tuple[bytes, bytes]], *, encoder: bool) -> Self:
        """The session of a generator's decoder or encoder, which keeps that generator alive."""
        session = cls.__new__(cls)
        generator.lend(session, encoder)
        session._origin = Origin.note(None, pairs)
        session._session_options = SessionOptions()
        session._note_ports()
        return session

    def _load(self, kind: int, source: bytes | bytearray | memoryview, options: Mapping[str, Any], *host: Any) -> None:
        pairs = _options.to_pairs(_options.with_current_device(options))
        self._origin = Origin.note(bytes(source) if kind == _PATH else None, pairs)
        self._open(kind, source, pairs, *host)
        self._note_ports()

    def _note_ports(self) -> None:
        inputs = self._ports(_INPUTS) + self._ports(_DEFAULT_INPUTS)
        self._input_types = {name: (onnx_type, code) for name, onnx_type, _, code in inputs}
        self._output_names = tuple(name for name, *_ in self._ports(_OUTPUTS))
        self._recording = False

    def __getstate__(self) -> dict[str, Any]:
        """A session pickles as its options, its choices and its file's path, or a bundle if it has no such file."""
        model, options = self._origin.model(self.save), self._origin.portable_options()
        choices = self._choices_made()
        return {"model": model, "options": options, "sess_options": self._session_options, "choices": choices}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        # In a context of its own, where no `ferrule.device` block applies.
        contextvars.Context().run(InferenceSession.__init__, self, state["model"], **state["options"])
        self._session_options = state["sess_options"]
        if "choices" in state:  # an earlier release's pickle has none
            self.set_choices(state["choices"])

    def _choices_made(self) -> dict[str, Any]:
        """As `choices`, without the layers that have none."""
        choices = self.choices()
        return choices | {"layers": {name: choice for name, choice in choices["layers"].items() if choice}}

    # ---- What the model declares ----

    def _node_args(self, which: int) -> list[NodeArg]:
        return [NodeArg(name, onnx_type, shape or []) for name, onnx_type, shape, _ in self._ports(which)]

    def get_inputs(self) -> list[NodeArg]:
        return self._node_args(_INPUTS)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default in the model, and may be fed."""
        return self._node_args(_DEFAULT_INPUTS)

    def get_outputs(self) -> list[NodeArg]:
        return self._node_args(_OUTPUTS)

    def get_modelmeta(self) -> ModelMetadata:
        facts = json.loads(self._metadata())
        texts = [facts[key] for key in ("producer_name", "graph_name", "graph_description", "domain", "description")]
        producer_name, graph_name, graph_description, domain, description = texts
        return ModelMetadata(
            producer_name, graph_name, graph_description, domain, description, int(facts["version"]), facts["custom"]
        )

    def get_session_options(self) -> SessionOptions:
        return self._session_options

    def get_providers(self) -> list[str]:
        return _compat.providers_of(self.stats()["backends"])

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {} for name in self.get_providers()}

    def set_providers(
        self, providers: Sequence[Provider] | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        """A session's devices are fixed, so this accepts only providers that come to the device that it has."""
        wanted, now = _compat.translate(None, providers, provider_options).get("device"), self.stats()["backends"][0]
        if not (wanted.lower() == now.lower() if wanted else self.get_providers() == [_compat.CPU_PROVIDER]):
            raise UnsupportedError(f"this session stays on {now}; give the providers to a new one")

    def disable_fallback(self) -> None:
        """Not needed: a failed run is never tried again on other providers."""

    enable_fallback = disable_fallback

    # ---- Running ----

    def _convert_input(self, name: str, value: Any) -> _native.Value:
        if name not in self._input_types:
            return _values.to_value(0, "", _values.UNDEFINED)  # the library refuses the name, and suggests another
        value = value._value if isinstance(value, OrtValue) else value
        onnx_type, code = self._input_types[name]
        try:
            tensor = _values.view(value) if onnx_type.startswith("tensor") else None
            return tensor or _device.borrow(self, value) or _values.to_value(value, onnx_type, code)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"input {name!r}: {error}") from error.__cause__

    def _prepare_run(
        self, output_names: Sequence[str] | None, feed: Feed, output_device: OutputDevice = None
    ) -> _requests.Run:
        names = () if output_names is None else _values.output_names(output_names)
        for name in names:
            if name not in self._output_names:
                known = ", ".join(map(repr, self._output_names))
                raise InvalidArgumentError(f"the model has no output {name!r}; its outputs are {known}")
        inputs = {name: self._convert_input(name, value) for name, value in _values.feed_dict(feed).items()}
        run = _requests.Run(self, inputs, names or self._output_names)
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
        if run_options is None:
            return _requests.start(run)
        request = run.request
        run_options._check()
        future = _requests.start(run)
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
        run.complete(run_options)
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

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        iobinding._run(self, run_options)

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Feed, run_options: RunOptions | None = None
    ) -> list[OrtValue]:
        return [OrtValue(output) for output in self.run(output_names, input_dict_ort_values, run_options)]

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
