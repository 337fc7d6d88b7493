"""Random masks round one attention, with feeds that broadcast and hold strange numbers, against ONNX Runtime."""

import numpy as np
import pytest
from cpu_support import guarded as at_the_end_of_memory
from decoders import BOOL, FLOAT, LOWEST
from raising_support import Layer, guarded, softmax
from support import CPU_ISAS, assert_close, open_onnxruntime, open_session


class Draw:
    def __init__(self, seed):
        self.rng, self.b = np.random.default_rng(seed), Layer()

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def condition(self):
        b, shift = self.b, self.pick(0, 0, 1, -1)
        visible = self.pick(
            lambda: b.LessOrEqual(b.keys, b.Add(b.queries, shift)),
            lambda: b.Not(b.Greater(b.keys, b.queries)),
            lambda: b.Cast(b.Trilu(b.filled(1, b.count, b.total), b.Add(b.past, shift), upper=0), to=BOOL),
            lambda: b.Greater(b.keys, b.Sub(b.queries, self.pick(1, 3, 70))),
            lambda: b.Cast(b.Unsqueeze("padding", [1, 2]), to=BOOL),
            lambda: b.Equal(b.Unsqueeze("padding", [1, 2]), 1),
        )()
        return self.pick(b.And, b.And, b.Or)(visible, self.condition()) if self.rng.random() < 0.4 else visible

    def model(self):
        b = self.b
        scores = b.scores()
        for _ in range(self.pick(1, 1, 2, 3)):
            visible, fill = self.condition(), self.pick(LOWEST, -np.inf, -1e9)
            form = self.pick("add", "where", "multiply")
            if form == "where":
                scores = b.Where(visible, scores, fill)
            elif form == "add":
                scores = b.Add(scores, b.Where(visible, 0.0, fill))
            else:
                scores = b.Add(b.Mul(b.Sub(1.0, b.Cast(visible, to=FLOAT)), max(fill, LOWEST)), scores)
        return b.finish(weights=self.pick(softmax, guarded)(b, scores))

    def feed(self, count):
        feed = self.b.feed(self.pick(0, 5, 63, 64, 300), count)
        feed["padding"] = self.pick(1, 1, 2) * feed["padding"][:, : self.pick(None, None, None, 1)]
        for name in self.pick([], [], [], ["q"], ["padding"], ["k", "v", "past_k", "past_v"]):
            feed[name] = feed[name][:1]
        spoilt = feed[self.pick("q", "k", "v", "past_k", "past_v")]
        if spoilt.size:
            spoilt.flat[self.rng.integers(spoilt.size)] = self.pick(0, np.nan, np.inf)
        return feed


@pytest.mark.parametrize("seed", range(60))
def test_any_mask_gives_the_graphs_answer(seed):
    draw = Draw(seed)
    model, count = draw.model(), draw.pick(1, 3, 40)
    ours = open_session(model, cpu_isa=draw.pick(*CPU_ISAS), threads=draw.pick(1, 2, 3, 16))
    theirs = open_onnxruntime(model)
    for _ in range(4):
        feed = draw.feed(count)
        assert_close(ours.run(None, at_the_end_of_memory(feed)), theirs.run(None, feed))
