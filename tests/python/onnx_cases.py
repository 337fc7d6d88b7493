"""The cases of ONNX's backend tests, for the release of onnx in requirements-dev.txt.

onnx ships the code of its cases, not their data, and running that code is slow. So it is run once, into an archive in
build/onnx-cases or in the folder that FERRULE_ONNX_CASES names. As a script, this prints the archive's path.
"""

import fcntl
import functools
import json
import os
import re
import warnings
import zipfile
from pathlib import Path
from typing import NamedTuple

import onnx
from onnx import numpy_helper

ROOT = Path(__file__).parents[2]
# The pinned release and not the installed one, since gpu-check takes the archive to a machine that may have another.
RELEASE = re.search(r"^onnx==(.+)$", (ROOT / "requirements-dev.txt").read_text(), re.MULTILINE)[1]
CASE_COUNTS = {"node": 2228, "pytorch-converted": 80, "pytorch-operator": 34, "simple": 26}

FORMS = {
    "tensor_type": (onnx.TensorProto, numpy_helper.to_array, numpy_helper.from_array),
    "sequence_type": (onnx.SequenceProto, numpy_helper.to_list, numpy_helper.from_list),
    "optional_type": (onnx.OptionalProto, numpy_helper.to_optional, numpy_helper.from_optional),
}


class Case(NamedTuple):
    name: str
    rtol: float = 1e-3
    atol: float = 1e-7


def fed_inputs(model):
    weights = {weight.name for weight in model.graph.initializer}
    return [port for port in model.graph.input if port.name not in weights]


def write_case(archive, case):
    """Lays a case out as ONNX's own tools do."""
    folder = f"{case.kind}/{case.name}"
    archive.writestr(f"{folder}/model.onnx", case.model.SerializeToString())
    archive.writestr(f"{folder}/data.json", json.dumps({"rtol": case.rtol, "atol": case.atol}))
    ((inputs, outputs),) = case.data_sets
    sides = [("input", fed_inputs(case.model), inputs), ("output", case.model.graph.output, outputs)]
    for side, ports, values in sides:
        for index, (port, value) in enumerate(zip(ports, values, strict=True)):
            message, _, to_message = FORMS[port.type.WhichOneof("value")]
            stored = value if isinstance(value, message) else to_message(value)
            archive.writestr(f"{folder}/test_data_set_0/{side}_{index}.pb", stored.SerializeToString())


def generate(path):
    from onnx.backend.test.case import model, node

    assert onnx.__version__ == RELEASE, f"generating the cases needs onnx {RELEASE}, not {onnx.__version__}"
    with warnings.catch_warnings(action="ignore"):  # some cases overflow or divide by zero on purpose
        cases = node.collect_testcases() + [case for case in model.collect_testcases() if case.kind == "simple"]
    with zipfile.ZipFile(path, "w") as archive:
        for case in cases:
            write_case(archive, case)


def generated_archive():
    """Of several processes that need the archive at once, one makes it and the others wait."""
    path = Path(os.environ.get("FERRULE_ONNX_CASES") or ROOT / "build" / "onnx-cases") / f"onnx-{RELEASE}.zip"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                generate(path.with_suffix(".part"))
                path.with_suffix(".part").replace(path)
    return path


def read_case(archive, members, folder):
    def values(side, ports):
        for index, port in enumerate(ports):
            message, to_value, _ = FORMS[port.type.WhichOneof("value")]
            yield to_value(message.FromString(archive.read(f"{folder}/test_data_set_0/{side}_{index}.pb")))

    model = onnx.ModelProto.FromString(archive.read(f"{folder}/model.onnx"))
    tolerances = json.loads(archive.read(f"{folder}/data.json")) if f"{folder}/data.json" in members else {}
    case = Case(folder.split("/")[1], **tolerances)
    return case, model, list(values("input", fed_inputs(model))), list(values("output", model.graph.output))


@functools.cache
def load_suite(suite, prefix=""):
    """Gives (case, model, inputs, outputs) for each case whose name starts with `prefix`, which may be a tuple."""
    stored = ROOT / "tests" / "data" / "onnx_pytorch_cases" / "cases.zip"
    with zipfile.ZipFile(stored if suite.startswith("pytorch") else generated_archive()) as archive:
        members = set(archive.namelist())
        names = sorted({member.split("/")[1] for member in members if member.startswith(f"{suite}/")})
        return [read_case(archive, members, f"{suite}/{name}") for name in names if name.startswith(prefix)]


def with_constant_inputs(model, inputs):
    """Makes each tensor input but the first a weight."""
    changed = onnx.ModelProto()
    changed.CopyFrom(model)
    del changed.graph.input[:]
    fed = []
    for index, (port, value) in enumerate(zip(fed_inputs(model), inputs, strict=True)):
        if index > 0 and port.type.HasField("tensor_type"):
            changed.graph.initializer.append(numpy_helper.from_array(value, port.name))
        else:
            changed.graph.input.append(port)
            fed.append(value)
    return changed, fed


if __name__ == "__main__":
    print(generated_archive())
