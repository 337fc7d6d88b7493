"""What InferenceSession has for the sake of onnxruntime's: its methods, and the private names that packages read."""

import copy
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from .. import _device, _native, _values
from .._errors import InvalidArgumentError, misuse
from .._status import Fail
from . import arguments
from .binding import IOBinding
from .memory import HOST_MEMORY, OrtMemoryInfo
from .metadata import ModelMetadata, NodeArg, OrtEpAssignedNode, OrtEpAssignedSubgraph
from .ort_value import OrtValue, OrtValueVector
from .profiling import Profile
from .providers import CPU_PROVIDER, OrtEpDevice, Provider, ProviderOptions, cpu_device, options_of, provider_of
from .run_options import RunOptions, checked_run_options
from .session_options import SessionOptions

_INPUTS, _DEFAULT_INPUTS, _OUTPUTS = range(3)


class CompatibleSession(_native.Session):
    """Each description is made when it is first asked for, and a subclass may assign to it."""

    _strict = True  # if not, keywords and inputs get by wherever they would in ONNX Runtime
    _model_path: Any = None
    _model_bytes: bytes | None = None
    _sess_options_initial: SessionOptions | None = None
    _enable_fallback = True
    _profile: Profile | None = None
    _profiling_start_time_ns = 0

    def _is_strict(self) -> bool:
        return self._strict and not arguments.stands_for_onnxruntime()

    def _note_ports(self) -> None:
        inputs = self._ports(_INPUTS) + self._ports(_DEFAULT_INPUTS)
        self._input_types = {name: (onnx_type, code) for name, onnx_type, _, code in inputs}
        self._output_names = tuple(name for name, *_ in self._ports(_OUTPUTS))

    def _take_session_options(self, given: SessionOptions | None, began_ns: int) -> None:
        if given is None:
            return
        self._sess_options = self._sess_options_initial = given
        if given.enable_profiling:
            self._profile, self._profiling_start_time_ns = Profile(self, given.profile_file_prefix, began_ns), began_ns
            self._set_profiled(True)

    @property
    def _sess(self) -> Self:
        return self

    @functools.cached_property
    def _sess_options(self) -> SessionOptions:
        return SessionOptions()

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    # ---- The model ----

    def _node_args(self, which: int) -> list[NodeArg]:
        return [NodeArg(name, onnx_type, shape or ()) for name, onnx_type, shape, _ in self._ports(which)]

    @functools.cached_property
    def _inputs_meta(self) -> list[NodeArg]:
        return self._node_args(_INPUTS)

    @functools.cached_property
    def _overridable_initializers(self) -> list[NodeArg]:
        return self._node_args(_DEFAULT_INPUTS)

    @functools.cached_property
    def _outputs_meta(self) -> list[NodeArg]:
        found = zip(self._output_names, json.loads(self._infer_outputs()), strict=True)
        return [NodeArg(name, facts["type"], facts["shape"] or ()) for name, facts in found]

    @functools.cached_property
    def _model_meta(self) -> ModelMetadata:
        facts = json.loads(self._metadata())
        texts = [facts[key] for key in ("producer_name", "graph_name", "graph_description", "domain", "description")]
        producer_name, graph_name, graph_description, domain, description = texts
        return ModelMetadata(
            producer_name, graph_name, graph_description, domain, description, int(facts["version"]), facts["custom"]
        )

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs_meta)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default in the model, and may be fed."""
        return list(self._overridable_initializers)

    def get_outputs(self) -> list[NodeArg]:
        """As the model declares them, completed by inference."""
        return list(self._outputs_meta)

    def get_modelmeta(self) -> ModelMetadata:
        """A copy, since programs convert the entries of its map in place."""
        return copy.deepcopy(self._model_meta)

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        return [HOST_MEMORY for _ in self._inputs_meta]

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        return [HOST_MEMORY for _ in self._output_names]

    def get_input_epdevices(self) -> list[OrtEpDevice]:
        return [cpu_device() for _ in self._inputs_meta]

    _input_meminfos = functools.cached_property(get_input_memory_infos)
    _output_meminfos = functools.cached_property(get_output_memory_infos)
    _input_epdevices = functools.cached_property(get_input_epdevices)

    # ---- Providers ----

    def _devices(self) -> list[str]:
        return list(json.loads(self._stats())["backends"])

    @functools.cached_property
    def _provider_options(self) -> dict[str, dict[str, str]]:
        return options_of(self._devices())

    @functools.cached_property
    def _providers(self) -> list[str]:
        return list(self._provider_options)

    @functools.cached_property
    def _fallback_providers(self) -> list[str]:
        return [CPU_PROVIDER]

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def set_providers(
        self, providers: Sequence[Provider] | None = None, provider_options: ProviderOptions | None = None
    ) -> None:
        """Opens the model anew if they come to another device."""
        wanted, now = (
            arguments.translate(None, providers, provider_options, self._is_strict()).get("device"),
            self._devices(),
        )
        if wanted.lower() == now[0].lower() if wanted else provider_of(now[0]) == CPU_PROVIDER:
            return
        self._move_to(wanted or "cpu")
        self._provider_options = options_of(self._devices())
        self._providers = list(self._provider_options)

    def _move_to(self, device: str) -> None:
        raise NotImplementedError

    def get_provider_graph_assignment_info(self) -> list[OrtEpAssignedSubgraph]:
        """One for each segment, with the nodes that remain once the graph has been simplified."""
        graph = json.loads(self._graph())["graphs"][0]
        providers = {each["name"]: provider_of(each["backend"]) for each in json.loads(self._report())["segments"]}
        nodes = [OrtEpAssignedNode(node["name"], node["domain"], node["op"]) for node in graph["nodes"]]
        return [
            OrtEpAssignedSubgraph(providers.get(part["segment"], CPU_PROVIDER), tuple(nodes[i] for i in part["nodes"]))
            for part in graph["parts"]
        ]

    def disable_fallback(self) -> None:
        """It changes nothing, since a failed run is never tried again on other providers."""
        self._enable_fallback = False

    def enable_fallback(self) -> None:
        self._enable_fallback = True

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """These tune providers that Ferrule does not have."""

    def get_tuning_results(self) -> list[dict[str, Any]]:
        """There are none, as with ONNX Runtime's CPU provider."""
        return []

    def set_tuning_results(self, results: Sequence[Mapping[str, Any]], *, error_on_invalid: bool = False) -> None:
        if results and error_on_invalid:
            raise misuse("tuning results are for providers that Ferrule does not have", RuntimeError, Fail)

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """Not needed: a recorded CUDA graph belongs to its engine, and ties up no binding."""

    # ---- Inputs ----

    def _convert_feed(self, feed: object) -> dict[str, _native.Value]:
        converted = {name: self._convert_input(name, value) for name, value in _values.feed_dict(feed).items()}
        return {name: value for name, value in converted.items() if value is not None}

    def _convert_input(self, name: str, value: Any) -> _native.Value | None:
        """For what the extension does not take as it is. The result is None if the input is to be left out."""
        value = value._fed() if isinstance(value, OrtValue) else value
        if name not in self._input_types:  # the library refuses the name, and suggests another
            return None if value is None else _values.to_value(0, "", _values.UNDEFINED)
        if isinstance(value, _native.Value):
            return value
        onnx_type, code = self._input_types[name]
        if value is None and not onnx_type.startswith("optional"):
            return self._in_place_of_none(name)
        try:
            return self._convert(value, onnx_type, code)
        except InvalidArgumentError as error:
            raise misuse(f"input {name!r}: {error}") from error.__cause__

    def _convert(self, value: Any, onnx_type: str, code: int) -> _native.Value:
        is_tensor = onnx_type.startswith("tensor")
        try:
            if type(value) is list:
                return _values.to_value(value, onnx_type, code)
            tensor = _values.view(value) if is_tensor else None
            return tensor or _device.borrow(self, value) or _values.to_value(value, onnx_type, code)
        except InvalidArgumentError:
            if self._is_strict() or not is_tensor or (cast := _cast_as_onnxruntime_does(value, code)) is None:
                raise
        return _values.to_value(cast, onnx_type, code)

    def _in_place_of_none(self, name: str) -> _native.Value | None:
        """None leaves an input its default, and will do for one that the run does not read."""
        has_default = any(port[0] == name for port in self._ports(_DEFAULT_INPUTS))
        return None if has_default else _values.to_value(None, "optional", _values.UNDEFINED)

    # ---- Runs ----

    def _complete(self, request: _native.Request, run_options: RunOptions | None) -> None:
        """Runs a request on this thread. The extension calls it for a run that is profiled, or may be refused."""
        options = None if run_options is None else checked_run_options(run_options)
        finish = self._profile and self._profile.begin_run(request)
        try:
            if options:
                options._watch(request)
            request.run()
        finally:
            if options:
                options._forget(request)
            if finish:
                finish()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        iobinding._run(self, run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return [OrtValue(output) for output in self.run(output_names, input_dict_ort_values, run_options)]

    def run_with_ortvaluevector(
        self,
        run_options: RunOptions | None,
        feed_names: Sequence[str],
        feeds: OrtValueVector,
        fetch_names: Sequence[str],
        fetches: OrtValueVector,
        fetch_devices: Sequence[object],
    ) -> None:
        """Writes into the values of `fetches`, or fills it with new ones if it is empty."""
        if len(feeds) != len(feed_names) or len(fetches) not in (0, len(fetch_names)):
            raise InvalidArgumentError("a vector of values must have one for each of its names")
        binding = IOBinding(self)
        binding._inputs = dict(zip(feed_names, feeds, strict=True))
        for name, place in zip(fetch_names, fetches or [OrtValue(None)] * len(fetch_names), strict=True):
            binding.bind_ortvalue_output(name, place)
        binding._run(self, run_options)
        fetches._values = binding.get_outputs()

    def create_ortvalue_from_shape_and_type(
        self, shape: Sequence[int], element_type: Any, device_type: str, device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, device_type, device_id, vendor_id)

    # ---- Profiling ----

    def end_profiling(self) -> str:
        """Writes the profile and returns its file's name, which is "" if the session is not being profiled."""
        profile, self._profile = self._profile, None
        self._set_profiled(False)
        if not profile:
            return ""
        profile.end()
        return profile.path

    def get_profiling_start_time_ns(self) -> int:
        return self._profiling_start_time_ns


def _cast_as_onnxruntime_does(value: Any, code: int) -> _values.Array | None:
    """It casts a list whatever is lost, and takes the `str` of any object for a string. None if it would refuse."""
    try:
        if code == _values.STRING and isinstance(value, list | np.ndarray):
            items = np.asarray(value, object) if isinstance(value, list) else value
            texts = [item if isinstance(item, bytes) else str(item) for item in items.flat]
            return np.array(texts, object).reshape(items.shape) if items.dtype == object else None
        return np.array(value, _values.numpy_dtype(code)) if isinstance(value, list) else None
    except (TypeError, ValueError, OverflowError):
        return None
