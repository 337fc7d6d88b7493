"""Seeded random rearrangements of an encoder's tokens, with random work along random axes, against `reference`.

FERRULE_RANDOM_LAYOUTS=FIRST:END picks the seeds.
"""

import os
import random

import numpy as np
from padded_models import HOLES, MASK, WIDTH, B, Net, Run, S

SEEDS = range(*map(int, os.environ.get("FERRULE_RANDOM_LAYOUTS", "0:200").split(":")))


class Rearranged:
    """A way to take [B, S, WIDTH] through reshapes and transposes. Most keep the batch and the sequence whole."""

    def __init__(self, dice):
        self.steps, self.shape = [], (B, S, WIDTH)
        groups = [[B], [S], [2, 2, 2]] if dice.random() < 0.85 else [[B], [2, 3], [2, 2, 2]]
        for _ in range(dice.randint(1, 3)):
            factors, groups = [factor for group in groups for factor in group], [[]]
            for factor in factors:
                groups[-1].append(factor)
                groups += [[] for _ in range(dice.choice([0, 0, 1, 1, 1, 2]))][: 7 - len(groups)]
            order = dice.sample(range(len(groups)), len(groups))
            self.steps.append((self.shape, [int(np.prod(group)) for group in groups], order))
            groups = [groups[axis] for axis in order]
            self.shape = tuple(int(np.prod(group)) for group in groups)

    def there(self, net, x):
        for _, shape, order in self.steps:
            x = net.Transpose(net.Reshape(x, shape), perm=order)
        return x

    def back(self, net, x):
        for shape, _, order in reversed(self.steps):
            x = net.Reshape(net.Transpose(x, perm=np.argsort(order).tolist()), list(shape))
        return x


def work(n, x, shape, dice):
    """Something that keeps the shape."""
    axis = dice.randrange(len(shape))
    size, last = shape[axis], shape[-1]
    some = [each if dice.random() < 0.4 else 1 for each in shape][dice.randrange(len(shape)) :]
    return dice.choice(
        [
            lambda: n.Add(x, n.normal(*some)),
            lambda: n.Mul(n.Expand(n.Tanh(n.Add(n.normal(*some), n.ReduceMean("x", keepdims=0))), list(shape)), x),
            lambda: n.Softmax(x, axis=axis),
            lambda: n.Sub(x, n.Unsqueeze(n.ReduceMax(x, [axis], keepdims=0), [axis])),
            lambda: n.Add(x, n.Expand(n.Slice(x, [-1], [size], [axis]), list(shape))),
            lambda: n.Add(x, n.Unsqueeze(n.Gather(x, size // 2, axis=axis), [axis])),
            lambda: n.Slice(n.Concat(n.normal(*shape), x, x, axis=axis), [-2], [-2 - 2 * size], [axis], [-2]),
            lambda: n.Mul(*n.Split(n.Concat(x, n.Relu(x), axis=axis), axis=axis, num_outputs=2, outputs=2)),
            lambda: n.Reshape(n.Gather(x, n.numbers.permutation(size)[None], axis=axis), list(shape)),
            lambda: n.GatherElements(x, n.numbers.integers(-size, size, shape), axis=axis),
            lambda: n.MatMul(x, n.normal(last, last, scale=last**-0.5)),
            lambda: n.MatMul(x, n.normal(*shape[-3:-2], last, last, scale=last**-0.5)),
            lambda: n.LayerNormalization(x, 1 + n.normal(*shape[axis:], scale=0.1), axis=axis, epsilon=0.1),
        ]
    )()


def head(n, x, layout, dice):
    shape, axis = layout.shape, dice.randrange(len(layout.shape))
    size, x = shape[axis], layout.there(n, x)
    weights = layout.there(n, n.Expand(n.floats(B, S, 1), [WIDTH]))
    position = n.Mod(n.ReduceSum("mask", keepdims=0), size)
    swapped = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2][-len(shape) :]
    narrow = [1 if at == axis or dice.random() < 0.3 else each for at, each in enumerate(shape)]
    return dice.choice(
        [
            lambda: n.Mul(x, weights),
            lambda: n.Where(n.Cast(weights, to=9), x, 1.0),
            lambda: n.MatMul(n.Transpose(weights, perm=swapped), x) if len(shape) > 1 else x,
            lambda: n.MatMul(x, n.Transpose(weights, perm=swapped)) if len(shape) > 1 else x,
            lambda: n.Gather(x, dice.randrange(-size, size), axis=axis),
            lambda: n.Slice(x, [size // 3], [size // 2 + 1], [axis]),
            lambda: n.Gather(x, position, axis=axis),
            lambda: n.GatherElements(x, n.Expand(position, narrow), axis=axis),
            lambda: n.GatherND(x, n.Mul(n.Reshape(position, [1]), [0] * axis + [1])),
        ]
    )()


def test_random_layouts():
    wholly_packed = 0
    for seed in SEEDS:
        dice, net = random.Random(seed), Net()
        layout = Rearranged(dice)
        x = layout.back(net, work(net, layout.there(net, net.layer("x")), layout.shape, dice))
        run = Run(net, head(net, net.layer(x), Rearranged(dice), dice), oracle="reference", tolerance=1e-4)
        try:
            run.live(mask=HOLES)
            wholly_packed += sum(run.live(mask=MASK)) < B * S and run.packed_share() > 60
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    assert wholly_packed > len(SEEDS) // 8, "about a fifth of the seeds should pack both layers"
