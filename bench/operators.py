"""Times single operators in each element type beside ONNX Runtime, and checks that their results agree."""

import argparse
import re
import statistics
import sys
import timeit
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidGraph
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

import ferrule

ROUNDS = 7
LIMIT = 2
FLOATS = "float double float16"
NUMBERS = f"{FLOATS} int64 int32 uint8"
ROWS, IMAGE = "[512, 768]", "[1, 64, 72, 72]"
WINDOW = "kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]"


@dataclass
class Case:
    """`node` and `inputs` are in ONNX's text syntax, with T for each of `types`.

    An input whose name starts with w is a weight. Integers are from 1 to 49, and floats from 0.1 to 1.
    """

    node: str
    inputs: str
    types: str


CASES = [
    *(Case(f"{op} (x)", f"T{ROWS} x", NUMBERS) for op in ["Abs", "Neg", "Sign", "Relu"]),
    *(Case(f"{op} (x)", f"T{ROWS} x", FLOATS) for op in ["Exp", "Log", "Tanh", "Sin", "Atan", "Sqrt", "Round"]),
    *(Case(f"{op} (x, z)", f"T{ROWS} x, T{ROWS} z", NUMBERS) for op in ["Add", "Mul", "Div", "Max", "Less"]),
    *(Case(f"{op} (x, z)", f"T{ROWS} x, T{ROWS} z", "bool") for op in ["And", "Xor"]),
    *(Case(f"Cast <to = {to}> (x)", f"T{ROWS} x", f"{NUMBERS} bool") for to in [1, 2, 7, 11]),
    Case("Sub (x, z)", "T[100000, 3] x, T[3] z", NUMBERS),
    Case("Where (c, x, z)", f"bool{ROWS} c, T{ROWS} x, T{ROWS} z", NUMBERS),
    *(
        Case(f"{op} (x, {axis})", f"T{ROWS} x", NUMBERS)
        for op in ["ReduceSum", "ReduceMax"]
        for axis in ["first", "last"]
    ),
    Case("ArgMax <axis = 1> (x)", f"T{ROWS} x", NUMBERS),
    Case("CumSum (x, zero)", f"T{ROWS} x", "float double int64"),
    Case("Softmax (x)", f"T{ROWS} x", FLOATS),
    Case("LayerNormalization (x, w)", f"T{ROWS} x, T[768] w", FLOATS),
    Case("MatMul (x, w)", "T[128, 512] x, T[512, 512] w", NUMBERS),
    Case("MatMul (x, z)", "T[5000, 4, 4] x, T[5000, 4, 4] z", FLOATS),
    Case("Transpose (x)", f"T{ROWS} x", f"{NUMBERS} bool"),
    Case("GatherElements <axis = 1> (x, i)", f"T{ROWS} x, int64{ROWS} i", f"{NUMBERS} bool"),
    Case('ScatterND <reduction = "add"> (x, i, z)', f"T{ROWS} x, int64[512, 1] i, T{ROWS} z", "float double int64"),
    Case("NonZero (x)", f"T{ROWS} x", "bool"),
    Case("Unique (x)", "T[50000] x", "int64 string"),
    Case(f"MaxPool <{WINDOW}> (x)", f"T{IMAGE} x", NUMBERS),
    Case('Resize <mode = "linear"> (x, , doubling)', f"T{IMAGE} x", NUMBERS),
    Case("GridSample (x, grid)", f"T{IMAGE} x, T[1, 72, 72, 2] grid", FLOATS),
    Case("DeformConv (x, w, shifts)", f"T{IMAGE} x, T[64, 64, 3, 3] w, T[1, 18, 70, 70] shifts", FLOATS),
    Case("NonMaxSuppression (boxes, scores, hundred)", "T[1, 20000, 4] boxes, T[1, 1, 20000] scores", "float"),
    Case("DFT <onesided = 1> (x)", "T[200, 400, 1] x", "float double"),
    Case("StringConcat (x, z)", "T[20000] x, T[20000] z", "string"),
    Case("Equal (x, z)", "T[20000] x, T[20000] z", "string"),
    Case(r'RegexFullMatch <pattern = "[a-z]+[1-3][0-9]"> (x)', "T[20000] x", "string"),
]
CONSTANTS = {
    "zero": np.array(0),
    "first": np.array([0]),
    "last": np.array([-1]),
    "hundred": np.array([100]),
    "doubling": np.array([1, 1, 2, 2], np.float32),
}


def values_for(port: onnx.ValueInfoProto, rng: np.random.Generator) -> np.ndarray:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type)
    shape = [dim.dim_value for dim in port.type.tensor_type.shape.dim]
    if dtype.kind == "f":
        return rng.uniform(0.1, 1, shape).astype(dtype)
    numbers = rng.integers(1, 50, shape)
    if dtype.kind == "O":
        return np.char.add("word", numbers.astype(str)).astype(object)
    return numbers > 25 if dtype.kind == "b" else numbers.astype(dtype)


def make(case: Case, element: str) -> tuple[bytes, dict[str, np.ndarray]]:
    inputs = re.sub(r"\bT\[", f"{element}[", case.inputs)
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 21]> g ({inputs}) => (y) {{ y = {case.node} }}'
    )
    graph, rng = model.graph, np.random.default_rng(0)
    values = {port.name: values_for(port, rng) for port in graph.input}
    feed = {name: value for name, value in values.items() if not name.startswith("w")}
    for name, value in (values | CONSTANTS).items():
        if name in graph.node[0].input and name not in feed:
            graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    for port in [port for port in graph.input if port.name not in feed]:
        graph.input.remove(port)
    return model.SerializeToString(), feed


def result_and_seconds(session: Any, feed: dict[str, np.ndarray]) -> tuple[np.ndarray, float]:
    """The session is closed on return, so that its threads do not spin during the other's turn."""
    return session.run(None, feed)[0], min(timeit.repeat(lambda: session.run(None, feed), number=1, repeat=ROUNDS))


def agree(case: Case, got: np.ndarray, expected: np.ndarray) -> bool:
    if got.shape != expected.shape or got.dtype != expected.dtype:
        return False
    if got.dtype.kind == "f":
        return bool(np.allclose(got, expected, 0, (1e-2 if got.itemsize == 2 else 1e-4) * np.abs(expected).max()))
    if case.node.startswith("Resize"):  # ONNX Runtime truncates integers, which the standard rounds
        return bool(np.abs(got.astype(int) - expected).max() <= 1)
    return np.array_equal(got, expected)


def race(pattern: str, threads: int) -> Iterator[tuple[str, str, float, bool]]:
    """Gives each case's name, type, speed-up and agreement, if ONNX Runtime has a kernel for it."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    for case in CASES:
        for element in case.types.split() if re.search(pattern, case.node) else []:
            model, feed = make(case, element)
            try:
                expected, theirs = result_and_seconds(onnxruntime.InferenceSession(model, options), feed)
            except (NoKernel, InvalidGraph, Fail):
                continue
            got, ours = result_and_seconds(
                ferrule.InferenceSession(model, threads=threads, compile_mode="strict"), feed
            )
            yield case.node, element, theirs / ours, agree(case, got, expected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression that picks operators")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    by_type, faults = defaultdict(list), []
    for name, element, speedup, agrees in race(args.pattern, args.threads):
        by_type[element].append((speedup, name.split()[0]))
        if not agrees or speedup < 1 / LIMIT:
            faults.append(f"{name} in {element} " + (f"takes {1 / speedup:.1f}x as long" if agrees else "differs"))
    print("| Type | Cases | Over ONNX Runtime, geometric mean | Least |\n|---|--:|--:|---|")
    for element, results in by_type.items():
        mean, (least, name) = statistics.geometric_mean(each for each, _ in results), min(results)
        print(f"| {element} | {len(results)} | {mean:.2f}x | {least:.2f}x ({name}) |")
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
