"""Compiling a model with Ferrule, and comparing it with eager PyTorch."""

import torch
import torch.nn.functional as F
from torch import nn


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend="ferrule", dynamic=dynamic, options=options)


def check(fast, model, *inputs):
    torch.testing.assert_close(fast(*inputs), model(*inputs), rtol=1e-4, atol=1e-5, check_stride=True)


def only_piece(graphs):
    (graph,) = graphs()
    (piece,) = graph["pieces"]
    assert graph["refusals"] == []
    assert graph["converted_nodes"] == graph["node_count"] > 0
    return piece


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Linear(8, 5)
        self.norm.running_mean.normal_()
        self.eval()

    def forward(self, x):
        y = self.norm(self.conv(x))
        y += x
        y = F.max_pool2d(y.relu_(), 3, 2, 1)
        return self.head(F.adaptive_avg_pool2d(y, 1).flatten(1)), y
