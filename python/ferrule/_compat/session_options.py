"""SessionOptions. It records what it is told, and a session acts on that when it is opened."""

import copy
import dataclasses
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .. import _native, _options, _values
from .._errors import InvalidArgumentError, misuse
from .enums import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, OrtExecutionProviderDevicePolicy
from .ort_value import OrtValue
from .providers import CPU_PROVIDER, FERRULE_PROVIDER, OrtEpDevice, Provider, get_all_providers, get_ep_devices

# A ferrule_override: its kind, name, tensor and size.
Override = tuple[int, bytes, _native.Value | None, int]

_WEIGHT, _WEIGHT_IF_PRESENT, _DIMENSION, _DENOTATION, _DATA_FILE, _DATA_FOLDER = range(6)
_DATA_FOLDER_ENTRY = "session.model_external_initializers_file_folder_path"
_POLICIES_FOR_SPEED = (OrtExecutionProviderDevicePolicy.PREFER_GPU, OrtExecutionProviderDevicePolicy.MAX_PERFORMANCE)
_MOST_SELECTED_DEVICES = 8  # the room that ONNX Runtime offers a delegate


@dataclasses.dataclass(slots=True, kw_only=True, eq=False)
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
    # The other methods that were called, in order: each one's name and arguments.
    _calls: tuple[tuple[str, tuple[Any, ...]], ...] = dataclasses.field(default=(), init=False, repr=False)

    def __setstate__(self, state: tuple[Mapping[str, Any] | None, Mapping[str, Any]]) -> None:
        for name, value in {"_calls": (), **(state[0] or {}), **state[1]}.items():  # an older pickle has no calls
            setattr(self, name, value)

    def _without_calls(self) -> "SessionOptions":
        """A copy that holds no weights or functions, for a session whose model has taken them in already."""
        twin = copy.copy(self)
        twin._calls = ()
        return twin

    def _note(self, method: str, *arguments: Any) -> None:
        self._calls += ((method, arguments),)

    def _arguments_of(self, method: str) -> list[tuple[Any, ...]]:
        return [arguments for name, arguments in self._calls if name == method]

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise misuse(f"the session options have no entry {key!r}")
        return self._entries[key]

    def set_load_cancellation_flag(self, value: bool) -> None:
        """While it is set, sessions with these options do not open. One that has begun to open is not stopped."""
        self._note("set_load_cancellation_flag", bool(value))

    def _is_cancelled(self) -> bool:
        return self._arguments_of("set_load_cancellation_flag")[-1:] == [(True,)]

    # ---- Changes to the model ----

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fixes the inputs' dimensions of this name, so that runs are held to the size."""
        self._note("add_free_dimension_override_by_name", name, operator.index(size))

    def add_free_dimension_override_by_denotation(self, name: str, size: int) -> None:
        self._note("add_free_dimension_override_by_denotation", name, operator.index(size))

    def add_initializer(self, *arguments: Any) -> None:
        """Takes a name and an OrtValue, which replaces that initializer in each model that has it."""
        if len(arguments) != 2:
            raise misuse("add_initializer takes a name and an OrtValue", TypeError)
        name, value = arguments
        if any(name == earlier for earlier, _ in self._arguments_of("add_initializer")):
            raise misuse(f"the initializer {name!r} has been added already")
        self._note("add_initializer", name, _checked_weight(name, value))

    def add_external_initializers(self, *arguments: Any) -> None:
        """Takes a list of names and a list of OrtValues, which replace those initializers and their data files."""
        names, values = _lists(arguments, 2, "add_external_initializers takes a list of names and one of OrtValues")
        self._note("add_external_initializers", names, list(map(_checked_weight, names, values)))

    def add_external_initializers_from_files_in_memory(self, *arguments: Any) -> None:
        """Takes the names of the model's external data files, their contents and their lengths, as three lists."""
        names, buffers, lengths = _lists(arguments, 3, "external data files are lists of names, buffers and lengths")
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            if not 0 <= length <= (size := memoryview(buffer).nbytes):
                raise misuse(f"the file {name!r} is given {size} bytes, so its length cannot be {length}")
        self._note("add_external_initializers_from_files_in_memory", names, buffers, lengths)

    def _overrides(self) -> tuple[Override, ...]:
        found: list[tuple[int, str, _native.Value | None, int]] = []
        for kind, method in (_DIMENSION, "name"), (_DENOTATION, "denotation"):
            sizes = dict(self._arguments_of(f"add_free_dimension_override_by_{method}"))
            found += [(kind, name, None, size) for name, size in sizes.items() if name and size >= 0]
        for names, values in self._arguments_of("add_external_initializers"):
            found += [(_WEIGHT, name, value._tensor(), 0) for name, value in zip(names, values, strict=True)]
        found += [(_WEIGHT_IF_PRESENT, n, value._tensor(), 0) for n, value in self._arguments_of("add_initializer")]
        for files in self._arguments_of("add_external_initializers_from_files_in_memory"):
            for name, buffer, length in zip(*files, strict=True):
                found.append((_DATA_FILE, name, _values.view(np.frombuffer(buffer, np.uint8, length)), 0))
        if folder := self._entries.get(_DATA_FOLDER_ENTRY):
            found.append((_DATA_FOLDER, folder, None, 0))
        return tuple((kind, _options.encode(name), tensor, size) for kind, name, tensor, size in found)

    # ---- Providers ----

    def add_provider(self, provider_name: str, provider_options: Mapping[str, str]) -> None:
        self._note("add_provider", provider_name, dict(provider_options))

    def add_provider_for_devices(self, ep_devices: Sequence[OrtEpDevice], provider_options: Mapping[str, str]) -> None:
        if len({device.ep_name for device in ep_devices}) != 1:
            raise InvalidArgumentError("add_provider_for_devices takes one or more devices, all of one provider")
        self._note("add_provider_for_devices", list(ep_devices), dict(provider_options))

    def set_provider_selection_policy(self, policy: OrtExecutionProviderDevicePolicy) -> None:
        """PREFER_GPU and MAX_PERFORMANCE choose CUDA if it is installed. The others choose the CPU."""
        self._note("set_provider_selection_policy", policy)

    def set_provider_selection_policy_delegate(self, delegate: Callable[..., Sequence[OrtEpDevice]]) -> None:
        """`delegate(devices, model_metadata, runtime_metadata, most)` chooses. Both kinds of metadata are empty."""
        self._note("set_provider_selection_policy_delegate", delegate)

    def has_providers(self) -> bool:
        return any("provider" in method for method, _ in self._calls)

    def _added_providers(self) -> list[tuple[str, Mapping[str, Any]]]:
        found = []
        for method, arguments in self._calls:
            if method == "add_provider":
                found.append((arguments[0], arguments[1]))
            elif method == "add_provider_for_devices":
                found.append((arguments[0][0].ep_name, arguments[0][0].ep_options | arguments[1]))
        return found

    def _providers(self) -> Sequence[Provider]:
        """Those to use if the session is given none."""
        if added := self._added_providers():
            return added
        for (delegate,) in self._arguments_of("set_provider_selection_policy_delegate")[-1:]:
            chosen = delegate(get_ep_devices(), {}, {}, _MOST_SELECTED_DEVICES)
            return [(device.ep_name, device.ep_options) for device in chosen]
        for (policy,) in self._arguments_of("set_provider_selection_policy")[-1:]:
            if int(policy) in _POLICIES_FOR_SPEED:
                return [device.ep_name for device in get_ep_devices() if device.ep_name != CPU_PROVIDER]
        return ()

    # ---- What only ONNX Runtime can do ----

    def register_custom_ops_library(self, *arguments: Any) -> None:
        """Takes the library's path. Only ONNX Runtime can load it, so Ferrule refuses a session with these options."""
        self._note("register_custom_ops_library", *map(os.fspath, arguments))

    def _refusal(self) -> str | None:
        """Why Ferrule cannot open a session with these options, if it cannot."""
        if self._arguments_of("register_custom_ops_library"):
            return (
                "a library of custom operators needs ONNX Runtime itself; "
                "ferrule.ort has the plug-in with which it runs the rest of a model on Ferrule"
            )
        return None

    def _unwritten_file(self) -> str | None:
        """Names a file that they ask for, which only ONNX Runtime can write."""
        if self.optimized_model_filepath:
            return "optimized_model_filepath"
        return "ep.context_enable" if self._entries.get("ep.context_enable") == "1" else None

    def _needs_onnxruntime(self) -> str | None:
        """Why ONNX Runtime would honour them more fully than Ferrule, if it would."""
        if setting := self._unwritten_file():
            return f"{setting} asks for a file that only ONNX Runtime writes"
        for name, _ in self._added_providers()[:1]:
            if name not in (*get_all_providers(), FERRULE_PROVIDER):
                return f"Ferrule has no backend for {name}"
        return self._refusal()

    def _for_onnxruntime(self, real: Any) -> Any:
        """A copy as the class of `real`, which is the onnxruntime package. It borrows the weights that these hold."""
        theirs = real.SessionOptions()
        for field in dataclasses.fields(self):
            if not field.name.startswith("_") and (value := getattr(self, field.name)) != field.default:
                is_enum = type(field.default) not in (bool, int, str)
                setattr(theirs, field.name, type(getattr(theirs, field.name))(int(value)) if is_enum else value)
        for key, value in self._entries.items():
            theirs.add_session_config_entry(key, value)
        for method, arguments in self._calls:
            getattr(theirs, method)(*(_argument_for(real, argument) for argument in arguments))
        return theirs


def _argument_for(real: Any, argument: Any) -> Any:
    if isinstance(argument, list):
        return [_argument_for(real, each) for each in argument]
    if isinstance(argument, OrtExecutionProviderDevicePolicy):
        return real.OrtExecutionProviderDevicePolicy(int(argument))
    return argument._for_onnxruntime(real) if isinstance(argument, OrtValue) else argument


def _lists(arguments: tuple[Any, ...], count: int, usage: str) -> list[list[Any]]:
    if len(arguments) != count or not all(isinstance(each, list | tuple) for each in arguments):
        raise misuse(usage, TypeError)
    if len(set(map(len, arguments))) != 1:
        raise misuse(f"{usage}, of one length")
    return list(map(list, arguments))


def _checked_weight(name: str, value: object) -> OrtValue:
    if not isinstance(value, OrtValue) or not value.is_tensor():
        raise misuse(f"the initializer {name!r} must be an OrtValue that holds a tensor, not {type(value).__name__}")
    return value
