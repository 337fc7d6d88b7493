"""`cpu` against `reference` on random encoders under random masks.

FERRULE_RANDOM_ENCODERS=FIRST:END picks the seeds, such as 0:20000.
"""

import os

import numpy as np
import pytest
from cpu_support import guarded
from random_encoders import Encoder
from support import CPU_ISAS, open_session

import ferrule

SEEDS = range(*map(int, os.environ.get("FERRULE_RANDOM_ENCODERS", "0:250").split(":")))
TOLERANCE = 2e-4
FEEDS = 5


def rounding_slack(encoder, model, feed, names, expected):
    """How far `reference`'s own answers move when the weights are off by rounding errors.

    That is far where scores are huge, or are rounded beside a fill of -10000 that covers a whole row.
    """
    slack, weights = [np.zeros_like(each) for each in expected], dict(encoder.weights)
    for _ in range(6):
        for name, array in weights.items():
            if array.dtype == np.float32 and array.ndim == 2 and array.shape[0] == encoder.width:
                encoder.weights[name] = array * encoder.numbers.uniform(1 - 4e-6, 1 + 4e-6, array.shape).astype("f")
        trial = open_session(encoder.model(), backends=["reference"]).run(names, feed)
        for total, got, exact in zip(slack, trial, expected, strict=True):
            total += np.nan_to_num(np.abs(got - exact), posinf=0).max(axis=-1, keepdims=True)
    encoder.weights = weights
    return slack


def agrees(got, expected, slack=0):
    # Which of NaN and infinity comes of an infinity depends on the order of the arithmetic.
    got, expected = (np.where(np.isinf(each), np.nan, each) for each in (got, expected))
    return got.shape == expected.shape and np.isclose(got, expected, TOLERANCE, TOLERANCE + slack, True).all()


def with_zeros_filled_in(encoder, feed, got, expected):
    """Gives the tokens that `padding=zero` has zeroed their computed values, if they may have been masked."""
    if got.ndim != 3 or got.shape[1] != encoder.length:
        return got
    mask = feed["mask"][encoder.batch - len(got) :]  # a head may take only the last sequence
    may_be_masked = (mask != 1) | (not encoder.keeps_ones)
    return np.where((may_be_masked & ~got.any(axis=-1))[..., None], expected, got)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_encoder(seed):
    encoder = Encoder(seed)
    model = encoder.model()
    reference = open_session(model, backends=["reference"])
    # A draw among the processor's instruction sets would give each machine other feeds.
    options = {"cpu_isa": CPU_ISAS[seed % len(CPU_ISAS)], "threads": encoder.pick(1, 2)}
    options["padding"] = encoder.pick("compute", "compute", "compute", "zero")
    options |= encoder.pick({"compile_mode": "strict"}, {"compile_mode": "frozen"}, {})
    session = ferrule.InferenceSession(model, backends=["cpu"], **options)
    names = encoder.pick(encoder.outputs, encoder.outputs[:1])
    for feed in [encoder.feed() for _ in range(FEEDS)]:
        got, expected = session.run(names, guarded(feed)), reference.run(names, feed)
        if options["padding"] == "zero":
            got = [with_zeros_filled_in(encoder, feed, *pair) for pair in zip(got, expected, strict=True)]
        if not all(map(agrees, got, expected)):
            with np.errstate(invalid="ignore"):
                slack = rounding_slack(encoder, model, feed, names, expected)
            assert all(map(agrees, got, expected, slack)), (options, feed["mask"], got, expected)
        session.wait()
    segments = session.report()["segments"]
    assert not any(segment["failures"] for segment in segments), "cpu fell back"
    assert session.stats()["compiles"] <= len(segments), "a mask caused a compile"


def test_a_fair_share_of_the_encoders_skips_work():
    """Otherwise the test above would compare two ways of computing everything."""
    packed = cut = 0
    for seed in range(50):
        encoder = Encoder(seed)
        session = open_session(encoder.model(fixed_shapes=True), backends=["cpu"])
        verdicts = {(each["work"], each["verdict"]) for each in session.report()["skipping"]}
        steps = [step for _ in range(FEEDS) for step in session.trace(encoder.feed())]
        skips = any(step.get("live_tokens", 0) < step.get("tokens", 0) for step in steps)
        packed += skips
        cut += ("unread rows", "skipped") in verdicts
        has_tokens = encoder.batch and encoder.length > 1 and not encoder.miss
        assert not has_tokens or any(work == "padding" for work, _ in verdicts), f"no verdict on seed {seed}"
    assert packed >= 20
    assert cut >= 10
