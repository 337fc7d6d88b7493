"""What the tests of `cpu`'s lower precisions share."""

import numpy as np
import pytest
from support import CPU_ISAS

# The options that select each set of kernels.
KERNELS = [{"cpu_isa": isa} for isa in CPU_ISAS]
KERNELS += [{"cpu_isa": isa, "vnni": False} for isa in CPU_ISAS if isa.startswith("avx")]
KERNELS += [{"cpu_isa": isa, "winograd": False} for isa in CPU_ISAS if isa == "avx512"]
each_kernel = pytest.mark.parametrize("kernel", KERNELS, ids=str)


def force(session, precision):
    """Makes every layer round as the precision says, whether or not that is faster at its size."""
    names = session.choices()["layers"]
    session.set_choices({"layers": {name: {"precision": precision, "forced": True} for name in names}})
    return session


def assert_each_is_near_float16(got, exact, magnitudes):
    """`magnitudes` is each result's sum of the magnitudes of its terms. Float16 operands err by up to 2^-10 of that."""
    assert (abs(got - exact) / magnitudes).max() <= 10 * 2**-10


def to_bits(x, bits):
    """Rounds to a significand of this many bits: 11 for float16, without its narrow range, or 8 for bfloat16."""
    fraction, exponent = np.frexp(np.asarray(x, np.float64))
    return np.ldexp(np.round(fraction * 2**bits) / 2**bits, exponent)
