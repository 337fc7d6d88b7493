"""The import hook that makes `onnxruntime` mean Ferrule.

Every Python under `ferrule exec` runs this as it starts. So it imports nothing until `onnxruntime` is asked for, and is
written in syntax that old Pythons read. The wheel has a second copy, as a top-level module, for ferrule-switch.pth.
"""

import _thread
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

SWITCH_VARIABLE = "FERRULE_SWITCH"
# The release of ONNX Runtime that Ferrule answers for, where none is installed.
VERSION = "1.32.0"
_NAME = "onnxruntime"
_METADATA = f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: {VERSION}\nSummary: Ferrule, in place of ONNX Runtime\n"


def is_on(variable: str, default: bool = False) -> bool:
    """Reads an environment variable as the library reads a BOOL option."""
    text = os.environ.get(variable)
    return text.lower() in ("1", "true", "on", "yes") if text else default


def _import_switch() -> "ModuleType":
    """A Python that has no Ferrule of its own borrows the one that this file is part of."""
    import importlib.util

    if sys.version_info < (3, 11):  # noqa: UP036
        raise ImportError("Ferrule needs Python 3.11 or later")
    own = importlib.util.find_spec("ferrule")
    if own is None or own.origin is None:
        package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
        spec: Any = importlib.util.spec_from_file_location("ferrule", os.path.join(package, "__init__.py"))
        sys.modules["ferrule"] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules["ferrule"])
        except BaseException:
            del sys.modules["ferrule"]
            raise
    return importlib.import_module("ferrule._switch")


class _Loader:
    """Runs the real package, if there is one, and then puts Ferrule's classes in it."""

    def __init__(self, real: "Any") -> None:
        self._real = real

    def __getattr__(self, name: str) -> "Any":
        return getattr(self.__dict__.get("_real"), name)  # what reads the real package's data files

    def create_module(self, spec: "ModuleSpec") -> None:
        return None

    def exec_module(self, module: "ModuleType") -> None:
        if self._real:
            self._real.exec_module(module)
        try:
            switch = _import_switch()
        except ImportError as error:
            if not self._real:
                raise ImportError(f"Ferrule cannot stand in for onnxruntime: {error}", name=_NAME) from error
            message = f"{sys.executable} cannot import Ferrule ({error}), so its sessions run on ONNX Runtime"
            sys.stderr.write(f"ferrule: warning: {message}\n")
        else:
            switch.take_over(module, is_real=bool(self._real))


class _Finder:
    """For sys.meta_path, where both `import` and importlib.metadata look."""

    is_ferrule_switch = True

    def __init__(self) -> None:
        # The threads inside _real_spec. Another hook may search sys.meta_path in its turn, and must pass over this one.
        self._searching: "set[int]" = set()  # noqa: UP037

    def _real_spec(self) -> "ModuleSpec | None":
        self._searching.add(_thread.get_ident())
        try:
            specs = (finder.find_spec(_NAME, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._searching.discard(_thread.get_ident())
        return spec if spec and spec.origin else None  # a mere folder of that name has no origin

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name != _NAME or _thread.get_ident() in self._searching:
            return None
        from importlib.machinery import ModuleSpec

        spec: Any = self._real_spec()
        if spec is None:
            spec = ModuleSpec(_NAME, None, origin=os.path.abspath(__file__))
            spec.has_location, spec.submodule_search_locations = True, [spec.origin]  # a place with nothing in it
        spec.loader = _Loader(spec.loader)
        return spec  # type: ignore[no-any-return]

    def find_distributions(self, context: "Any" = None) -> "list[Any]":
        """Answers no search of particular folders, so pip still sees what is really installed."""
        name = getattr(context, "name", None) or _NAME
        if name.lower() != _NAME or getattr(context, "path", sys.path) is not sys.path or self._real_spec():
            return []
        import importlib.metadata
        import pathlib

        class Distribution(importlib.metadata.Distribution):
            def read_text(self, filename: str) -> "str | None":
                return {"METADATA": _METADATA, "top_level.txt": _NAME}.get(filename)

            def locate_file(self, path: "Any") -> "Any":
                return pathlib.Path(__file__).parent / path

        return [Distribution()]


def add_finder() -> None:
    if not any(hasattr(finder, "is_ferrule_switch") for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


def start() -> None:
    """Called as a Python starts."""
    if is_on(SWITCH_VARIABLE):
        add_finder()
