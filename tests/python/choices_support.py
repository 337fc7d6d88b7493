"""Hand-made choices of precision, and a small model to put them on."""

import numpy as np
from support import make_model, node, random

WIDTH = 128
WEIGHTS = {name: random(WIDTH, WIDTH, seed=seed) / WIDTH**0.5 for seed, name in enumerate(["u", "v"])}


def two_layers(names=("first", "second")):
    nodes = [node("MatMul", "x u", "h", name=names[0]), node("Tanh", "h", "t", name="tanh")]
    nodes.append(node("MatMul", "t v", "y", name=names[1]))
    return make_model(nodes, {"x": (np.float32, ["batch", WIDTH])}, "y", WEIGHTS)


def feed(rows=48, seed=0):
    return {"x": random(rows, WIDTH, seed=seed)}


def exact(given):
    return np.tanh(given["x"].astype(np.float64) @ WEIGHTS["u"]) @ WEIGHTS["v"]


def forced(precision):
    """A choice that rounds on every processor and for every shape."""
    return {"precision": precision, "forced": True}


def calibration(name, array, axis=-1):
    channels = np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1).astype(np.float64)
    found = {"lowest": channels.min(1), "highest": channels.max(1), "mean": channels.mean(1)}
    found["rms"] = np.sqrt((channels**2).mean(1))
    return {"value": name, "axis": axis} | {key: each.astype(np.float32).tolist() for key, each in found.items()}


def lowered(session, given):
    """The precision of each layer that a run computes in less than float32."""
    return {step["layer"]: step["precision"] for step in session.trace(given) if "precision" in step}


OUTCOME = {"max_error": 0.01, "error": 0.004, "gain": 1.75, "samples": 24}
CHOICES = {"layers": {"first": forced("f16"), "second": "f32"}, "outcome": OUTCOME}
CHOICES["calibration"] = [calibration("x", feed()["x"])]
