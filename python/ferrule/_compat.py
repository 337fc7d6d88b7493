"""The classes and arguments of the onnxruntime package, so that code written for it runs unchanged."""

import dataclasses
import enum
import logging
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

from . import _log, _native, _options
from ._errors import CancelledError, InvalidArgumentError, UnsupportedError

Provider = str | tuple[str, Mapping[str, Any]]

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
OPENVINO_PROVIDER = "OpenVINOExecutionProvider"
# The backend of each provider. That of OpenVINO comes last, so that passing the whole list on does not choose it.
_BACKENDS = {CUDA_PROVIDER: "cuda", CPU_PROVIDER: "cpu", OPENVINO_PROVIDER: "openvino"}
# Keywords of onnxruntime.InferenceSession that tune only what Ferrule has not.
IGNORED_KEYWORDS = ("disabled_optimizers", "enable_fallback", "read_config_from_model")
_DATA_FOLDER_ENTRY = "session.model_external_initializers_file_folder_path"
_FLUSH_ENTRY = "session.set_denormal_as_zero"


@dataclasses.dataclass
class NodeArg:
    """A model's input or output. A dynamic size is its name, or None if it has none."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclasses.dataclass
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclasses.dataclass(slots=True, kw_only=True)
class SessionOptions:
    """What bears on answers or threads becomes an option. The rest tunes ONNX Runtime, and is ignored."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    _entries: dict[str, str] = dataclasses.field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        if key == _DATA_FOLDER_ENTRY:
            raise UnsupportedError(f"{key} is not supported; open the model by its path, with its data beside it")
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise InvalidArgumentError(f"the session options have no entry {key!r}")
        return self._entries[key]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Not needed: every engine is compiled for the sizes that really arrive."""

    add_free_dimension_override_by_denotation = add_free_dimension_override_by_name

    def register_custom_ops_library(self, *arguments: Any) -> NoReturn:
        raise UnsupportedError(
            "ONNX Runtime's custom operators and replaced initializers need ONNX Runtime itself; "
            "ferrule.ort has the plug-in with which it runs the rest of a model on Ferrule"
        )

    add_initializer = add_external_initializers = register_custom_ops_library
    add_external_initializers_from_files_in_memory = register_custom_ops_library


class RunOptions:
    """Setting `terminate`, from any thread, stops the runs that were given these options and refuses new ones."""

    def __init__(self) -> None:
        self.log_severity_level = -1
        self.log_verbosity_level = 0
        self.logid = ""
        self.only_execute_path_to_fetches = False
        self._entries: dict[str, str] = {}
        self._terminate = False
        self._lock = threading.RLock()
        self._requests: set[_native.Request] = set()

    @property
    def terminate(self) -> bool:
        return self._terminate

    @terminate.setter
    def terminate(self, value: bool) -> None:
        with self._lock:
            self._terminate = value
            for request in list(self._requests) if value else ():
                request.cancel()

    def add_run_config_entry(self, key: str, value: str) -> None:
        """These tune ONNX Runtime, and change nothing here."""
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise InvalidArgumentError(f"the run options have no entry {key!r}")
        return self._entries[key]

    def add_active_adapter(self, adapter: Any) -> NoReturn:
        raise UnsupportedError("LoRA adapters need ONNX Runtime itself; feed their weights as inputs instead")

    def _check(self) -> None:
        if self._terminate:
            raise CancelledError("the run was cancelled, because its RunOptions have `terminate` set")

    def _watch(self, request: _native.Request) -> None:
        """Takes a request that has been started, or is about to be run."""
        with self._lock:
            self._requests.add(request)
            if self._terminate:
                request.cancel()

    def _forget(self, request: _native.Request) -> None:
        with self._lock:
            self._requests.discard(request)


def translate(
    sess_options: SessionOptions | None,
    providers: Sequence[Provider] | None,
    provider_options: Sequence[Mapping[str, Any]] | None,
) -> dict[str, Any]:
    """The options that ONNX Runtime's arguments come to. What cannot be honoured gets a warning."""
    options = {} if sess_options is None else _translate_session_options(sess_options)
    for name, settings in _with_settings(providers or (), provider_options):
        if name == CPU_PROVIDER:
            break  # it takes every node, so nothing after it matters
        if name in _BACKENDS and _options.available_backends([_BACKENDS[name]], start_drivers=True):
            device = settings.get("device_id", 0) if name == CUDA_PROVIDER else settings.get("device_type", "CPU")
            options["device"] = f"{_BACKENDS[name]}:{device}"
            break
        others = [each for each in get_available_providers() if each != name]
        _warn(f"provider {name!r} is skipped; there are {', '.join(others)}")
    return options


def _translate_session_options(given: object) -> dict[str, Any]:
    if not isinstance(given, SessionOptions):
        # ONNX Runtime's own class does not tell whether it holds initializers, so taking it could change the answer.
        raise InvalidArgumentError(
            "the second argument takes ferrule.SessionOptions, which has the fields of onnxruntime.SessionOptions; "
            "Ferrule's own options are keywords"
        )
    options: dict[str, Any] = {}
    if given.intra_op_num_threads > 0:
        options["threads"] = given.intra_op_num_threads
    if given.use_deterministic_compute:
        options["compile_mode"] = "strict"  # a stand-in may round differently from the engine that follows it
    if given._entries.get(_FLUSH_ENTRY) == "1":
        options["flush_subnormals"] = True
    if given.enable_profiling:
        _warn("enable_profiling writes no file here: use session.trace() or `ferrule bench --trace`", depth=1)
    if given.optimized_model_filepath:
        _warn("optimized_model_filepath writes no file here: use session.save()", depth=1)
    return options


def _with_settings(
    providers: Sequence[Provider], provider_options: Sequence[Mapping[str, Any]] | None
) -> Iterator[tuple[str, Mapping[str, Any]]]:
    providers = [providers] if isinstance(providers, str) else providers
    if provider_options and len(provider_options) != len(providers):
        raise InvalidArgumentError("providers and provider_options must be of the same length")
    for provider, settings in zip(providers, provider_options or [{}] * len(providers), strict=True):
        yield (provider, settings) if isinstance(provider, str) else provider


def _warn(message: str, depth: int = 0) -> None:
    """Blames the session's caller. `depth` is how far below `translate` this is called."""
    warnings.warn(message, stacklevel=4 + depth)


def providers_of(devices: Sequence[str]) -> list[str]:
    """The providers that stand for a session's devices."""
    backends = [device.partition(":")[0] for device in devices]
    names = {backend: name for name, backend in _BACKENDS.items() if name != CPU_PROVIDER}
    return [*dict.fromkeys(names[backend] for backend in backends if backend in names), CPU_PROVIDER]


def get_all_providers() -> list[str]:
    return list(_BACKENDS)


def get_available_providers() -> list[str]:
    available = _options.available_backends(_BACKENDS.values(), start_drivers=False)
    return [name for name, backend in _BACKENDS.items() if backend in available]


def get_device() -> str:
    return "GPU" if CUDA_PROVIDER in get_available_providers() else "CPU"


def disable_telemetry_events() -> None:
    """Ferrule has none."""


def enable_telemetry_events() -> None:
    """Ferrule has none."""


def preload_dlls(*arguments: Any, **keywords: Any) -> None:
    """Not needed: a backend finds its libraries when it is first used."""


def set_default_logger_verbosity(level: int) -> None:
    """Ferrule's log has severities only."""


def set_default_logger_severity(severity: int) -> None:
    """Sets the level of the logger "ferrule": 0 is verbose, 1 info, 2 warning, 3 error and 4 fatal."""
    if severity not in range(5):
        raise InvalidArgumentError(f"a severity is from 0 to 4, not {severity!r}")
    _log.logger.setLevel(logging.DEBUG * (severity + 1))
    _log.follow_logger_level()
