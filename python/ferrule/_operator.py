"""One operator, compiled and run without a model file."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from . import _options, _values
from ._session import _OPERATOR, InferenceSession


class Operator:
    """`Operator("Softmax", {"axis": -1})(x)`. Keywords that are not named here are options, as for a session.

    Each combination of input types has a session, whose cache keeps the engines for the shapes that come.
    """

    def __init__(
        self,
        op: str,
        attributes: Mapping[str, Any] | None = None,
        *,
        outputs: int = 1,
        opset: int | None = None,
        domain: str = "",
        **options: Any,
    ) -> None:
        self._description = {"op": op, "domain": domain, "outputs": outputs, "attributes": dict(attributes or {})}
        if opset is not None:
            self._description["opset"] = opset
        self._options = _options.with_current_device(options)
        self._sessions: dict[tuple[str | None, ...], InferenceSession] = {}
        self._lock = threading.Lock()

    def session(self, *inputs: Any) -> InferenceSession:
        """The session that runs inputs of these types, for its statistics and report."""
        types = tuple(None if each is None else _values.name_of(np.asarray(each).dtype) for each in inputs)
        with self._lock:
            if types not in self._sessions:
                description = _values.to_json(self._description | {"inputs": types})
                self._sessions[types] = InferenceSession._of(_OPERATOR, description.encode(), self._options)
            return self._sessions[types]

    def __call__(self, *inputs: Any) -> Any:
        """None leaves an optional input out. Returns the output, or a list if there are several."""
        session = self.session(*inputs)
        given = (each for each in inputs if each is not None)
        outputs = session.run(None, dict(zip(session._input_types, given, strict=True)))
        return outputs[0] if len(outputs) == 1 else outputs
