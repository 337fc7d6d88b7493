"""Each test compiles afresh, with seeded weights and no gradients."""

import pytest
import torch

import ferrule.torch


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def graphs():
    """Reports the graphs that this test compiled."""
    earlier = {graph["name"] for graph in ferrule.torch.report()["graphs"]}
    return lambda: [graph for graph in ferrule.torch.report()["graphs"] if graph["name"] not in earlier]
