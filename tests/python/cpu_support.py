"""Running a few nodes on `cpu`, with their inputs laid out in memory in several ways."""

import ctypes
import mmap

import numpy as np
from support import CPU_ISAS, assert_close, make_model, node, open_session, run_onnxruntime

LAYOUTS = ["row_major", "channels_last", "gaps", "scrambled"]
INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]


def ints(*values):
    return np.array(values, np.int64)


def guarded(feed):
    """A copy in which each array ends where unreadable memory begins, so that reading past it is a crash."""

    def copy(array):
        end = -(-max(array.nbytes, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + end), mmap.PAGESIZE, 0) == 0
        placed = memory[end - array.nbytes : end].view(array.dtype).reshape(array.shape)
        placed[...] = array
        return placed

    return {name: copy(np.asarray(array)) for name, array in feed.items()}


def stored_as(name, array, layout, rng):
    """Nodes, constants and an array to feed, which make `name` a view with this layout and the value `array`."""
    rank = array.ndim
    order = list(range(rank))
    if layout == "scrambled":
        order = rng.permutation(rank).tolist()
    elif layout != "row_major" and rank > 2:
        order = [0, *order[2:], 1]
    stored = array.transpose(order)
    nodes = [node("Transpose", f"{name}_cut", name, perm=np.argsort(order).tolist())]
    step = int(rng.choice([1, 1, 2, -1])) if layout == "scrambled" else 1
    margin = 3 if layout in ("gaps", "scrambled") else 0
    wide = np.full((*stored.shape[:-1], stored.shape[-1] * abs(step) + margin), 99, array.dtype)
    start, end = (margin, wide.shape[-1]) if step > 0 else (wide.shape[-1] - 1, margin - 1)
    wide[..., start:end:step] = stored
    constants = {f"{name}_{i}": ints(value) for i, value in enumerate([start, end, -1, step])}
    return [node("Slice", [f"{name}_stored", *constants], f"{name}_cut"), *nodes], constants, wide


def laid_out(nodes, feed, outputs, weights, layouts, opset, seed=0):
    """The model and its feed. `layouts` is one for all the inputs, or one for each by name."""
    rng = np.random.default_rng(seed)
    layouts = dict.fromkeys(feed, layouts) if isinstance(layouts, str) else layouts
    before, weights, stored = [], dict(weights or {}), {}
    for name, array in feed.items():
        if array.ndim == 0 or array.size == 0 or layouts[name] == "row_major":
            stored[name] = array
            continue
        more, constants, stored[f"{name}_stored"] = stored_as(name, array, layouts[name], rng)
        before += more
        weights |= constants
    return make_model(before + nodes, stored, outputs, weights, opset), stored


def run_cpu(model, feed, isa=CPU_ISAS[-1], threads=1, **options):
    """The outputs, and the kinds of the steps other than copies. Nothing may leave `cpu` or be evaluated plainly."""
    session = open_session(model, cpu_isa=isa, threads=threads, require_full=True, **options)
    kinds = [step["kind"] for step in session.trace(feed)]
    assert not [kind for kind in kinds if kind.startswith("plain")], kinds
    return session.run(None, guarded(feed)), [kind for kind in kinds if kind != "copy"]


def check(nodes, feed, weights=None, outputs="y", *, layouts=LAYOUTS, kinds=None, expected=None, **settings):
    """Compares with `expected`, or else ONNX Runtime, in each layout and under each instruction set."""
    opset, tolerance = settings.get("opset", 21), settings.get("tolerance", 1e-5)
    if expected is None:
        expected = run_onnxruntime(make_model(nodes, feed, outputs, weights, opset), feed)
    for layout in layouts:
        after, names, wanted = [], outputs.split(), list(expected)
        if layout in ("gaps", "scrambled") and wanted[0].ndim > 1:  # the result is written into part of another
            axis = 1 if layout == "gaps" else -1
            after = [node("Concat", [names[0]] * 2, "joined", axis=axis)]
            names[0], wanted[0] = "joined", np.concatenate([wanted[0]] * 2, axis)
        model, stored = laid_out(nodes + after, feed, names, weights, layout, opset, wanted[0].size)
        for isa in CPU_ISAS:
            got, used = run_cpu(model, stored, isa, settings.get("threads", 1))
            assert kinds is None or used == kinds, (used, layout)
            try:
                assert_close(got, wanted, tolerance)
            except AssertionError as error:
                error.add_note(f"{layout}, {isa}")
                raise


def random_values(rng, shape, dtype):
    """Normal floats, or integers from the type's whole range."""
    kind = np.dtype(dtype).kind
    if kind in "fb":
        values = rng.normal(size=shape)
        return np.asarray(values > rng.choice([-3, 0, 3]) if kind == "b" else values, dtype)
    return np.asarray(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True))


def check_at_random(rng, nodes, feed, weights, expected, outputs="y", *, slack=1, trials=1, opset=21):
    """Compares under each instruction set, in layouts and on numbers of threads that `rng` chooses.

    Integers must be equal. A float may be off by `slack` times 64 epsilons of the largest finite result, or of 1.
    """
    for isa in CPU_ISAS * trials:
        layouts = {name: rng.choice(["row_major", *LAYOUTS]) for name in feed}
        threads = int(rng.integers(1, 4))
        model, stored = laid_out(nodes, feed, outputs, weights, layouts, opset, rng.integers(1000))
        where = f"{isa}, {threads} threads, {layouts}, {[(x.shape, x.dtype.name) for x in feed.values()]}"
        for got, wanted in zip(run_cpu(model, stored, isa, threads)[0], expected, strict=True):
            if wanted.dtype.kind != "f" or slack == 0:
                np.testing.assert_array_equal(got, wanted, where, strict=True)
                continue
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
            error = slack * 64 * np.finfo(wanted.dtype).eps * largest
            np.testing.assert_allclose(got, wanted, 0, error, err_msg=where, strict=True)
