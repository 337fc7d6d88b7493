"""Runs the command-line tool on models that give their inputs back, in the working directory."""

import numpy as np
import onnx
from support import make_model, node, run_cli

BAD_INPUT = 3


def save_echo_model(inputs):
    nodes = [node("Identity", [name], [f"{name}_out"]) for name in inputs]
    onnx.save(make_model(nodes, inputs, [f"{name}_out" for name in inputs], opset=25), "echo.onnx")


def echo(like, *arguments):
    """What a model's only input received."""
    save_echo_model({"x": like})
    run_cli("run", "echo.onnx", "-o", "out.npz", *arguments)
    return np.load("out.npz")["x_out"]


def refusal(like, *arguments, expect=BAD_INPUT):
    save_echo_model({"x": like})
    return run_cli("run", "echo.onnx", *arguments, expect=expect).stderr


def assert_same(got, expected):
    assert (got.dtype, got.shape, got.tolist()) == (expected.dtype, expected.shape, expected.tolist())
