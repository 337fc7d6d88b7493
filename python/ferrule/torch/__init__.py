"""The backend of `torch.compile(model, backend="ferrule")`, for inference.

>>> with torch.inference_mode():
...     y = torch.compile(model, backend="ferrule", options={"threads": 2})(x)
>>> print(ferrule.torch.summary())
"""

from ._backend import backend
from ._report import report, summary

__all__ = ["backend", "report", "summary"]
