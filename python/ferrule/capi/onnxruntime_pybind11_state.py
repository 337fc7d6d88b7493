"""The names of ONNX Runtime's extension module: its exceptions, and the classes that the package passes on."""

from ferrule._compat import *  # noqa: F403
from ferrule._compat import SessionOptions
from ferrule._compat.enums import ArenaExtendStrategy as ArenaExtendStrategy
from ferrule._compat.ort_value import OrtValueVector as OrtValueVector
from ferrule._session import InferenceSession as InferenceSession
from ferrule._status import *  # noqa: F403

kNextPowerOfTwo, kSameAsRequested = ArenaExtendStrategy


def get_default_session_options() -> SessionOptions:
    return SessionOptions()
