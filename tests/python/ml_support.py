"""Holding one node of ai.onnx.ml against ONNX Runtime."""

import numpy as np
from support import CPU_ISAS, make_model, node, open_session, run_onnxruntime

ML = "ai.onnx.ml"
# `reference` is in each list for strings and maps. The fallback is in none.
WAYS = [{"backends": ["reference"]}] + [{"backends": ["cpu", "reference"], "cpu_isa": isa} for isa in CPU_ISAS]


def ml_model(op, like, outputs="y", version=1, **attributes):
    """A model of one node, whose input "x" has the type of `like` and any shape."""
    port = (like.dtype, None) if isinstance(like, np.ndarray) else like
    return make_model([node(op, "x", outputs, domain=ML, **attributes)], {"x": port}, outputs, opsets={ML: version})


def assert_same_arrays(got, expected, tolerance):
    for one, other in zip(got, expected, strict=True):
        assert (one.dtype, one.shape) == (other.dtype, other.shape)
        if one.dtype.kind == "f":
            np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(one, other)


def check(model, *feeds, expected=None, tolerance=1e-5, **options):
    """Each feed is a dict, or the input "x". Without `expected`, a list for each feed, ONNX Runtime gives it."""
    feeds = [feed if isinstance(feed, dict) and "x" in feed else {"x": feed} for feed in feeds]
    expected = expected or [run_onnxruntime(model, feed) for feed in feeds]
    for way in WAYS:
        session = open_session(model, **way, **options)
        for feed, answers in zip(feeds, expected, strict=True):
            assert_same_arrays(session.run(None, feed), answers, tolerance)
        assert "onnxruntime" not in {segment["backend"] for segment in session.report()["segments"]}
