"""Holds all that is public against a checked-in list, so that nothing is removed, changed or added by accident.

Run this file to append what is new to the list. Lines are never taken out of it.
"""

import ast
import enum
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

from support import BUILD, ROOT, run_cli

import ferrule

LIST = ROOT / "tests/data/public_surface.txt"
MADE_BY_FERRULE = {
    "BackendRep",
    "DeviceTensor",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "TokenSequence",
}  # so no constructor is promised


def exported_symbols():
    table = subprocess.run(["nm", "-D", "--defined-only", BUILD / "libferrule.so"], capture_output=True, check=True)
    return [f"symbol {name}" for name in re.findall(r" (ferrule\w+|fr_\w+)$", table.stdout.decode(), re.M)]


def c_declarations():
    for header in sorted((ROOT / "include/ferrule").glob("*.h")):
        text = " ".join(re.sub(r"//.*|#.*", "", header.read_text()).split())
        yield from (f"c {each}" for each in re.findall(r"(?:FERRULE_API |typedef (?=[^;{]*\(\*))([^;]*);", text))
        yield from (f"c {each.strip()}" for each in re.findall(r"\bFERRULE_\w+ = [^,}]+", text))
        for name, members in re.findall(r"typedef struct (\w+) \{(.*?)\}", text):
            yield from (f"c {name} member {i}: {each.strip()}" for i, each in enumerate(members.split(";")[:-1]))


def python_names(path, thing):
    yield f"python {path}"
    if inspect.isfunction(thing) or inspect.ismethod(thing):
        for place, each in enumerate(inspect.signature(thing).parameters.values()):
            if each.name != "self":
                where = f" at {place}" if each.kind <= each.POSITIONAL_OR_KEYWORD else ""
                yield f"python {path}({each.replace(annotation=each.empty)}{where})"
    elif inspect.ismodule(thing):
        for name in thing.__all__:
            yield from python_names(f"{path}.{name}", getattr(thing, name))
    elif inspect.isclass(thing) and issubclass(thing, enum.Enum):
        yield from (f"python {path}.{each.name} = {each.value}" for each in thing)
    elif inspect.isclass(thing):
        if issubclass(thing, Exception):
            yield from (f"python {path} is a {base.__name__}" for base in thing.__bases__)
        ours = [each for each in thing.__mro__ if each.__module__.startswith("ferrule")]
        special = ["__call__", "__dlpack__", "__len__"] + ["__init__"] * (thing.__name__ not in MADE_BY_FERRULE)
        for name in {name: None for each in ours for name in [*vars(each), *inspect.get_annotations(each)]}:
            if not name.startswith("_") or name in special:
                yield from python_names(f"{path}.{name}", getattr(thing, name, None))


def torch_names():
    """It is read, not imported, so that this needs no PyTorch."""
    module = ast.parse((Path(ferrule.__file__).parent / "torch/__init__.py").read_text())
    (names,) = (each.value for each in module.body if ast.unparse(each).startswith("__all__"))
    return [f"python ferrule.torch.{name}" for name in ast.literal_eval(names)]


def command_line():
    def flags(text):
        return [flag for line in re.findall(r"^  (-\w, |    )(--\S+)", text, re.M) for flag in line if flag.strip()]

    for command in re.findall(r"^  ([a-z]+)  ", run_cli("--help").stdout, re.M):
        own_part = run_cli(command, "--help").stdout.split("\nOptions (")[0]
        yield from (f"cli {command} {flag.strip(', ')}" for flag in flags(own_part))
    in_python = subprocess.check_output([sys.executable, "-m", "ferrule", "generate", "--help"], text=True)
    for line in re.findall(r"^  (-.*?)(?:  |$)", in_python.partition("the library's")[0], re.M):
        yield from (f"cli generate {flag}" for flag in re.findall(r"-[-a-z]+", line))
    yield from (f"option {flag}" for flag in flags(run_cli("help", "options").stdout))


def surface():
    python = [
        *python_names("ferrule", ferrule),
        *python_names("ferrule.backend", importlib.import_module("ferrule.backend")),
        *python_names("ferrule.text", importlib.import_module("ferrule.text")),
    ]
    return dict.fromkeys([*exported_symbols(), *c_declarations(), *python, *torch_names(), *command_line()])


def test_the_surface_is_as_listed():
    listed, present = set(LIST.read_text().splitlines()), set(surface())
    assert not listed - present, "these are promised to users, and must keep working"
    assert not present - listed, f"these would become promises; if they should, run {Path(__file__).name}"


if __name__ == "__main__":
    known = set(LIST.read_text().splitlines())
    with LIST.open("a") as file:
        file.writelines(f"{line}\n" for line in surface() if line not in known)
