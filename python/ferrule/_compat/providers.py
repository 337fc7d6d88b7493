"""ONNX Runtime's execution providers, in terms of Ferrule's devices."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from .. import _native, _options, ort
from .._errors import UnsupportedError, misuse
from .._status import Fail
from .enums import OrtDeviceMemoryType, OrtDeviceVendorId, OrtHardwareDeviceType
from .memory import HOST_MEMORY, OrtMemoryInfo

Provider = str | tuple[str, Mapping[str, Any]]
ProviderOptions = Sequence[Mapping[str, Any]]

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
OPENVINO_PROVIDER = "OpenVINOExecutionProvider"
FERRULE_PROVIDER = ort.get_ep_name()
# It runs only operators that call web services, yet comes first in the list that programs copy from ONNX Runtime.
AZURE_PROVIDER = "AzureExecutionProvider"
# The backend of each provider. That of OpenVINO comes last, so that passing the whole list on does not choose it.
_BACKENDS = {CUDA_PROVIDER: "cuda", CPU_PROVIDER: "cpu", OPENVINO_PROVIDER: "openvino"}
# The provider's option that chooses among a backend's devices, and its default.
_DEVICE_OPTIONS = {CUDA_PROVIDER: ("device_id", "0"), OPENVINO_PROVIDER: ("device_type", "CPU")}
_PLUG_IN_FILE = "libferrule_ort.so"
_registrations: set[str] = set()  # of the plug-in


def _with_settings(
    providers: Sequence[Provider], provider_options: ProviderOptions | None
) -> list[tuple[str, Mapping[str, Any]]]:
    providers = [providers] if isinstance(providers, str) else list(providers)
    if provider_options and len(provider_options) != len(providers):
        raise misuse("providers and provider_options must be of the same length")
    given = zip(providers, provider_options or [{}] * len(providers), strict=True)
    pairs = [(provider, settings or {}) if isinstance(provider, str) else provider for provider, settings in given]
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[1], Mapping)):
            raise misuse(f"a provider is a name, or a name and a dict of its options, not {pair!r}")
    return pairs


def choose(providers: Sequence[Provider], provider_options: ProviderOptions | None) -> tuple[dict[str, Any], list[str]]:
    """The options for the first provider that can be used, and a warning for each one before it."""
    skipped: list[str] = []
    for name, settings in _with_settings(providers, provider_options):
        if name == CPU_PROVIDER:
            break  # it takes every node, so nothing after it matters
        if name == FERRULE_PROVIDER:
            return {key: value for key, value in settings.items() if _options.is_option(key)}, skipped
        if name in _BACKENDS and _options.available_backends([_BACKENDS[name]], start_drivers=True):
            return {"device": f"{_BACKENDS[name]}:{settings.get(*_DEVICE_OPTIONS[name])}"}, skipped
        if name != AZURE_PROVIDER:
            others = [each for each in get_available_providers() if each != name]
            skipped.append(f"provider {name!r} is skipped; there are {', '.join(others)}")
    return {}, skipped


def provider_of(device: str) -> str:
    backend = device.partition(":")[0]
    return next((name for name, each in _BACKENDS.items() if each == backend), CPU_PROVIDER)


def options_of(devices: Sequence[str]) -> dict[str, dict[str, str]]:
    """The providers that stand for a session's devices, in order, each with the option that names its device."""
    found: dict[str, dict[str, str]] = {}
    for device in devices:
        if (name := provider_of(device)) != CPU_PROVIDER:
            option, default = _DEVICE_OPTIONS[name]
            found.setdefault(name, {option: device.partition(":")[2] or default})
    return found | {CPU_PROVIDER: {}}


def get_all_providers() -> list[str]:
    return list(_BACKENDS)


def get_available_providers() -> list[str]:
    available = _options.installed_backends(_BACKENDS.values())
    return [name for name, backend in _BACKENDS.items() if backend in available]


def get_device() -> str:
    return "GPU" if CUDA_PROVIDER in get_available_providers() else "CPU"


# ---- Providers as devices ----


@dataclasses.dataclass(frozen=True, eq=False)
class OrtHardwareDevice:
    type: OrtHardwareDeviceType
    vendor: str = ""
    vendor_id: int = 0
    device_id: int = 0
    metadata: dict[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, eq=False)
class OrtEpDevice:
    ep_name: str
    device: OrtHardwareDevice
    ep_options: dict[str, str] = dataclasses.field(default_factory=dict)
    ep_metadata: dict[str, str] = dataclasses.field(default_factory=lambda: {"version": _native.version()})
    ep_vendor: str = "Ferrule"

    def memory_info(self, memory_type: OrtDeviceMemoryType) -> OrtMemoryInfo:
        """Every OrtValue is in the host's memory."""
        return HOST_MEMORY


def cpu_device(ep_name: str = CPU_PROVIDER) -> OrtEpDevice:
    return OrtEpDevice(ep_name, OrtHardwareDevice(OrtHardwareDeviceType.CPU))


def get_ep_devices() -> list[OrtEpDevice]:
    """The CPU; then the first GPU if CUDA is installed, and the CPU again if Ferrule's plug-in has been registered."""
    devices = [cpu_device()]
    if CUDA_PROVIDER in get_available_providers():
        gpu = OrtHardwareDevice(OrtHardwareDeviceType.GPU, "NVIDIA", OrtDeviceVendorId.NVIDIA)
        devices.append(OrtEpDevice(CUDA_PROVIDER, gpu, {"device_id": "0"}))
    return devices + [cpu_device(FERRULE_PROVIDER)] * bool(_registrations)


def register_execution_provider_library(registration_name: str, library_path: str | os.PathLike[str]) -> None:
    """Takes only Ferrule's own plug-in, whose work a session then does directly."""
    if os.path.basename(library_path) != _PLUG_IN_FILE:
        raise UnsupportedError(f"the provider library {os.fspath(library_path)!r} needs ONNX Runtime itself")
    if registration_name in _registrations:
        raise misuse(f"a library is already registered as {registration_name!r}", Fail)
    _registrations.add(registration_name)


def unregister_execution_provider_library(registration_name: str) -> None:
    if registration_name not in _registrations:
        raise misuse(f"no library is registered as {registration_name!r}", Fail)
    _registrations.remove(registration_name)
