"""DFT, STFT and RotaryEmbedding on `cpu`, against NumPy in float64."""

import numpy as np
import pytest
from cpu_support import check, ints, run_cpu
from support import CPU_ISAS, make_model, node, random

# Powers of 2, each radix, and lengths that need Bluestein's method before and after they are halved.
LENGTHS = [1, 2, 3, 8, 11, 22, 26, 63, 64, 97, 400, 490, 512, 1009, 4096]


def as_complex(parts):
    return parts[..., 0].astype(np.float64) + (1j * parts[..., 1].astype(np.float64) if parts.shape[-1] == 2 else 0)


def run_transform(op, x, weights, trial, **attributes):
    names = ["x", *(name if value is not None else "" for name, value in weights.items())]
    given = {name: value for name, value in weights.items() if value is not None}
    model = make_model([node(op, names, "y", **attributes)], {"x": x}, "y", given, 20)
    [got], kinds = run_cpu(model, {"x": x}, CPU_ISAS[trial % len(CPU_ISAS)], 1 + trial % 2)
    assert kinds == ["fft"]
    return got


def assert_spectrum(got, expected):
    assert got.shape[:-1] == expected.shape
    assert np.linalg.norm(as_complex(got) - expected) <= 8 * np.finfo(got.dtype).eps * np.linalg.norm(expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("length", LENGTHS)
def test_dft(length, dtype):
    rng = np.random.default_rng(length)
    forms = [(1, 0, 0), (1, 0, 1), (2, 0, 0), (1, 1, 0), (2, 1, 0), (2, 1, 1)]
    for trial, (parts, inverse, onesided) in enumerate(forms, length):
        given = max(length + rng.choice([0, 0, 3, -3]), 1)
        x = rng.standard_normal((rng.choice([1, 3, 11]), given, rng.choice([1, 2]), parts)).astype(dtype)
        weights = {"length": np.array(length), "axis": np.array(1)}
        got = run_transform("DFT", x, weights, trial, inverse=inverse, onesided=onesided)
        function = [[np.fft.fft, np.fft.rfft], [np.fft.ifft, np.fft.irfft]][inverse][onesided]
        assert_spectrum(got, function(as_complex(x).real if parts == 1 else as_complex(x), length, axis=1))


@pytest.mark.parametrize(("length", "step"), [(20, 5), (400, 160), (22, 30), (15, 1), (13, 4)])
@pytest.mark.parametrize("parts", [1, 2])
def test_stft(length, step, parts):
    x, window = random(2, length + 18 * step + step // 2, parts), random(length, seed=1)
    frames = np.lib.stride_tricks.sliding_window_view(as_complex(x), length, axis=1)[:, ::step]
    for trial, onesided in enumerate([0, 1, 0] if parts == 1 else [0, 0, 0]):
        weights = {"step": np.array(step), "window": window if trial else None, "length": np.array(length)}
        got = run_transform("STFT", x, weights, trial, onesided=onesided)
        assert_spectrum(
            got, np.fft.fft(frames * (window if trial else 1))[..., : length // 2 + 1 if onesided else None]
        )
        if parts == 1:  # these zeros are exact and positive, so that a negative bin's phase is +pi
            assert not got[:, :, [0] if length % 2 else [0, length // 2], 1].view(np.uint32).any()


def test_a_nan_stays_in_its_own_series():
    x = random(20, 64, 1)
    x[3, 5], x[4] = np.nan, x[4] * 1e30
    for trial in range(len(CPU_ISAS)):
        got = run_transform("DFT", x, {}, trial)
        assert np.isnan(as_complex(got[3])).all()
        assert_spectrum(got[5:], np.fft.fft(as_complex(x[5:])))


def rotated(x, cos, sin, interleaved):
    """`x` is [batch, heads, length, size], and the tables are [batch, length, pairs]."""
    pairs, y = cos.shape[-1], x.astype(np.float64)
    first, second = (
        (np.s_[0 : 2 * pairs : 2], np.s_[1 : 2 * pairs : 2])
        if interleaved
        else (np.s_[:pairs], np.s_[pairs : 2 * pairs])
    )
    a, b, cos, sin = y[..., first], y[..., second], cos[:, None], sin[:, None]
    y[..., first], y[..., second] = a * cos - b * sin, a * sin + b * cos
    return y.astype(x.dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(("size", "pairs"), [(2, 1), (12, 6), (64, 32), (50, 19), (32, 3)])
def test_rotary_embedding_is_one_step(size, pairs, interleaved, dtype):
    x, positions = random(2, 3, 5, size, dtype=dtype), ints(4, 0, 8, 1, 1, 2, 3, 7, 6, 5).reshape(2, 5)
    tables = {"cos": random(9, pairs, dtype=dtype, seed=1), "sin": random(9, pairs, dtype=dtype, seed=2)}
    expected = rotated(x, tables["cos"][positions], tables["sin"][positions], interleaved)
    attributes = {"interleaved": interleaved, "rotary_embedding_dim": 2 * pairs if 2 * pairs < size else 0}
    settings = {"opset": 23, "tolerance": 1e-5 if dtype == np.float32 else 2e-3}
    nodes = [node("RotaryEmbedding", "x cos sin positions", "y", **attributes)]
    _, kinds = run_cpu(make_model(nodes, {"x": x}, "y", tables | {"positions": positions}, 23), {"x": x})
    assert kinds[-1:] == ["rotary"]
    check(nodes, {"x": x, "positions": positions}, tables, expected=[expected], layouts=["scrambled"], **settings)

    x, expected = (each.swapaxes(1, 2).reshape(2, 5, -1) for each in (x, expected))
    nodes = [node("RotaryEmbedding", "x cos sin positions", "y", num_heads=3, **attributes)]
    check(nodes, {"x": x, "positions": positions}, tables, expected=[expected], layouts=["gaps"], **settings)


@pytest.mark.parametrize(
    ("products", "ends", "fused"),
    [
        ("ac bs as bc", (0, 4, 4, 8), True),
        ("ac bs ac bs", (0, 4, 4, 8), False),
        ("ac bs bs ac", (0, 4, 4, 8), False),
        ("ac bs as bc", (4, 8, 0, 4), False),
        ("ac bs as bc", (0, 4, 3, 7), False),
    ],
)
def test_near_misses_of_a_rotation(products, ends, fused):
    nodes = [node("Slice", "x e0 e1 last", "a"), node("Slice", "x e2 e3 last", "b")]
    nodes += [node("Mul", list(factors), f"p{i}") for i, factors in enumerate(products.split())]
    nodes += [node("Sub", "p0 p1", "re"), node("Add", "p2 p3", "im"), node("Concat", "re im", "y", axis=-1)]
    feed = {"x": random(3, 5, 8), "c": random(5, 4, seed=1), "s": random(4, seed=2)}
    weights = {f"e{i}": ints(end) for i, end in enumerate(ends)} | {"last": ints(-1)}
    check(nodes, feed, weights, layouts=["row_major"])
    assert ("rotary" in run_cpu(make_model(nodes, feed, "y", weights), feed)[1]) == fused


@pytest.mark.parametrize("isa", CPU_ISAS)
def test_the_faint_bins_of_a_steady_signal_are_not_rounded_to_zero(isa):
    """Vocoders divide a bin's parts to find its phase, and their source is steady wherever it is unvoiced."""
    window = np.hanning(21)[:20].astype(np.float32)
    x = np.repeat(random(9, 1, 1), 20, axis=1)
    model = make_model([node("STFT", "x step window", "y")], {"x": x}, "y", {"step": np.array(5), "window": window}, 20)
    [got], _ = run_cpu(model, {"x": x}, isa, 1)
    expected = np.fft.rfft(x[..., 0].astype(np.float64) * window)
    np.testing.assert_allclose(as_complex(got)[:, 0], expected, rtol=1e-4)
