"""Running models on a GPU backend: `opencl`, or the one that FERRULE_TEST_GPU names."""

import os

import numpy as np
from support import assert_close, make_model, open_session, require_backend, run_onnxruntime

GPU = os.environ.get("FERRULE_TEST_GPU", "opencl")


def open_on_gpu(model, **options):
    """No other backend runs any of it."""
    require_backend(GPU)
    return open_session(model, **({"backends": [GPU], "require_full": True, "cache_dir": ""} | options))


def any_shapes(nodes, feed, weights=None, outputs="y", opset=21):
    """A model that takes the feed's types in any shape."""
    return make_model(nodes, {name: (array.dtype, None) for name, array in feed.items()}, outputs, weights, opset)


def step_kinds(session, feed):
    return [step["kind"].removeprefix("library ") for step in session.trace(feed)]


def check(nodes, feeds, weights=None, outputs="y", *, kinds=None, expected=None, tolerance=1e-5, opset=21, **options):
    """Compares with `expected(**feed)`, or else ONNX Runtime. `kinds` are those of the first feed's steps."""
    feeds = feeds if isinstance(feeds, list) else [feeds]
    model = any_shapes(nodes, feeds[0], weights, outputs, opset)
    session = open_on_gpu(model, **options)
    for feed in feeds:
        with np.errstate(all="ignore"):
            wanted = expected(**feed) if expected else run_onnxruntime(model, feed)
        assert_close(session.run(None, feed), wanted, tolerance)
    assert kinds is None or step_kinds(session, feeds[0]) == kinds
    return session
