"""Running one exported group."""

import threading
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from .._errors import Error, UnsupportedError
from .._session import InferenceSession
from . import _internals, _tensors
from ._export import Export
from ._partition import Group, is_free, value_of
from ._settings import Settings
from ._weights import Watch

# After this many calls with no change, weights that were being fed are prepared again.
_SETTLED_CALLS = 16
# Early calls are compared with PyTorch's answers. These relative errors are far above rounding, in each precision.
_MISTRANSLATED = {"f32": 1e-3, "tf32": 5e-2, "f16": 5e-2, "bf16": 5e-2, "int8": 0.25}


class _Instance:
    """The session for one module's weights. Those that change from call to call are fed to it like inputs."""

    def __init__(self, export: Export, settings: Settings, weights: Sequence[torch.Tensor]) -> None:
        self._export, self._settings = export, settings
        self._watch = Watch(weights, settings.frozen, settings.threads)
        self._marks: Sequence[object] | None = None
        self._changing: set[int] = set()  # the weights that changed in consecutive calls, by position
        self._quiet_calls = 1
        self.session: InferenceSession | None = None
        self.fed: list[int] = []  # positions among the inputs
        self.references: list[weakref.ref[torch.Tensor]] = []

    def update(self, weights: Sequence[torch.Tensor]) -> bool:
        """Makes the session right for the weights as they are now, and says whether that took a new one."""
        marks = self._watch.marks(weights)
        if self._marks is None:
            stale = True
        elif marks != self._marks:
            changed = {i for i, mark in enumerate(marks) if mark != self._marks[i]}
            stale = not changed <= self._changing
            if not self._quiet_calls:
                self._changing |= changed
            self._quiet_calls = 0
        else:
            self._quiet_calls += 1
            if not self._changing or self._quiet_calls < _SETTLED_CALLS:
                return False
            self._changing, stale = set(), True
        self._marks = None  # if opening fails, the next call tries again
        if stale:
            positions = self._export.weights
            constants = {positions[i]: each for i, each in enumerate(weights) if i not in self._changing}
            self.session = None  # frees the old weights first
            self.session = self._export.open(constants, self._settings)
            self.fed = [index for index in range(len(self._export.input_names)) if index not in constants]
        self._marks = marks
        return stale


class Piece:
    """Dynamo runs one graph for all modules of a kind, so there is a session for each set of weights that is alive."""

    def __init__(self, group: Group, export: Export, settings: Settings) -> None:
        self.node_count = sum(not is_free(node) and _internals.is_operator(node.target) for node in group.nodes)
        self.failure: str | None = None  # why PyTorch runs it after all
        self.runs = self.loads = 0
        self._export, self._settings = export, settings
        self._in_pytorch = group.to_module()
        self._instances: dict[tuple[int, ...], _Instance] = {}
        # Inputs that held one value throughout at every check so far, as a warm-up's zeros do. None before the first.
        self._uniform: list[int] | None = None
        has_halves = any(getattr(value_of(node), "dtype", None) == torch.float16 for node in group.nodes)
        precision = str(settings.option("precision") or "f32").lower()
        self._tolerance = max(_MISTRANSLATED.get(precision, 0), _MISTRANSLATED["f16" if has_halves else "f32"])
        self._lock = threading.Lock()

    def sessions(self) -> list[InferenceSession]:
        return [session for each in list(self._instances.values()) if (session := each.session) is not None]

    def run(self, *inputs: Any) -> Sequence[torch.Tensor]:
        if self.failure:
            return self._run_in_pytorch(inputs)
        try:
            outputs = self._run_session(inputs)
        except (OSError, MemoryError):
            raise
        except Error as error:
            reason: str | None = f"a run failed: {error}"
        else:
            if self._uniform is not None and all(_is_uniform(inputs[index]) for index in self._uniform):
                return outputs
            reason = None
        expected = self._run_in_pytorch(inputs)  # where the inputs are at fault, this raises what the caller expects
        if reason := reason or _difference(outputs, expected, self._tolerance):
            self._give_up(reason)
            return expected
        untried = set(range(len(inputs))).difference(self._export.weights) if self._uniform is None else self._uniform
        self._uniform = [index for index in untried if _is_uniform(inputs[index])]
        return outputs

    def _run_in_pytorch(self, inputs: Sequence[Any]) -> Sequence[torch.Tensor]:
        outputs: Sequence[torch.Tensor] = self._in_pytorch.forward(*inputs)
        return outputs

    def _run_session(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        export = self._export
        weights = [inputs[index] for index in export.weights]
        with self._lock:
            instance = self._instance_for(weights)
            self.loads += instance.update(weights)
            self.runs += 1
            session, fed = instance.session, instance.fed
        assert session is not None
        feed = {export.input_names[i]: _tensors.to_array(inputs[i], export.input_orders[i]) for i in fed}
        return list(map(_tensors.to_tensor, session.run(None, feed), export.output_orders))

    def _instance_for(self, weights: Sequence[torch.Tensor]) -> _Instance:
        key, instances = tuple(map(id, weights)), self._instances
        if (instance := instances.get(key)) is None:
            instance = instances[key] = _Instance(self._export, self._settings, weights)
            instance.references = [weakref.ref(tensor, lambda _: instances.pop(key, None)) for tensor in weights]
        return instance

    def _give_up(self, reason: str) -> None:
        if self._settings.options.get("require_full"):
            raise UnsupportedError(f"require_full is set, but {reason}")
        self.failure = reason
        self._instances.clear()
        warnings.warn(f"{self.node_count} nodes go back from Ferrule to PyTorch, because {reason}", stacklevel=1)


def _is_uniform(value: Any) -> bool:
    """Whether it is a tensor of several elements that are all the same. A wrong translation often agrees on those."""
    return isinstance(value, torch.Tensor) and value.numel() > 1 and torch.equal(*value.detach().aminmax())


def _difference(outputs: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], tolerance: float) -> str | None:
    for got, wanted in zip(outputs, expected, strict=True):
        if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
            return f"it gave {got.dtype}{list(got.shape)} where PyTorch gives {wanted.dtype}{list(wanted.shape)}"
        got, wanted = got.double(), wanted.double()
        finite = wanted.isfinite()
        if not torch.equal(got[~finite].nan_to_num(), wanted[~finite].nan_to_num()):
            return "its answer has other NaNs or infinities than PyTorch's"
        error, size = torch.dist(got[finite], wanted[finite]), wanted[finite].norm()
        if not error <= tolerance * size + 1e-5:
            return f"its answer is off PyTorch's by {error / size:.1e}"
    return None
