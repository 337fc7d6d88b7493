"""What the options of torch.compile come to."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import torch

from .._errors import InvalidArgumentError
from .._operator import Operator
from .._options import with_current_device
from . import _internals


@dataclasses.dataclass(frozen=True)
class Settings:
    options: Mapping[str, Any]  # of each session
    frozen: bool  # weights are trusted not to change without PyTorch's knowledge
    on_cpu: bool  # so that an input costs no copy

    @property
    def threads(self) -> int:
        return int(self.option("threads") or 0) or torch.get_num_threads()

    def option(self, name: str) -> Any:
        """As it was given here or in the environment, or else None."""
        given = self.options.get(name)
        return os.environ.get(f"FERRULE_{name.upper()}") if given is None else given


def read(given: Mapping[str, Any]) -> Settings:
    options = with_current_device(given)
    frozen = options.pop("freezing", _internals.inductor_freezes())
    if not isinstance(frozen, bool):
        raise InvalidArgumentError(f"`freezing` is True or False, not {frozen!r}")
    if options.get("placement"):
        raise InvalidArgumentError("`placement` names ONNX nodes, so it does not apply to torch.compile; use `device`")
    if "outputs" in options or os.environ.get("FERRULE_OUTPUTS"):
        raise InvalidArgumentError("`outputs` names ONNX outputs, so it does not apply to torch.compile")
    if str(options.get("padding")).lower() == "zero":
        raise InvalidArgumentError(
            "`padding=zero` does not apply to torch.compile, where more code may read any output"
        )
    options["padding"] = options.get("padding") or "compute"  # whatever the environment says
    if not os.environ.get("FERRULE_THREADS"):
        options.setdefault("threads", torch.get_num_threads())
    # A wrong option is an error now, and never a reason to stay in PyTorch.
    lenient: dict[str, Any] = {**options, "require_full": False}
    report = Operator("Relu", **lenient).session(torch.zeros(1, dtype=torch.float32, device="cpu")).report()
    return Settings(options, frozen, report["backends"][0] == "cpu")
