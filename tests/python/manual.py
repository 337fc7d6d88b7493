"""Runs the examples in the manual. docs/building.md says how a page marks them.

As a script, it runs the blocks that standard input lists, in the current folder.
"""

import ast
import asyncio
import dataclasses
import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

import ferrule

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")])
LANGUAGES = {"python", "sh", "console", "c", "json"}
# Too large for `make test`. The tests that install one run the blocks that need it.
LARGE_PACKAGES = {"torch", "ray", "tensorflow", "onnxruntime_genai"}
BLOCK = re.compile(
    r"^<!-- setup\n(?P<setup>.*?)^-->$"
    r"|^(?:<!-- (?:not run: (?P<reason>[^\n]+)|needs: (?P<needs>[^\n]+)) -->\n)?"
    r"```(?P<language>\w*)\n(?P<code>.*?)^```$",
    re.MULTILINE | re.DOTALL,
)


@dataclasses.dataclass
class Block:
    page: str
    line: int  # where its code starts
    language: str
    code: str
    needs: list[str]


def blocks(page):
    text, found = page.read_text(), []
    for match in BLOCK.finditer(text):
        part, language = ("setup", "python") if match["setup"] else ("code", match["language"])
        if language in LANGUAGES and not match["reason"]:
            line = text.count("\n", 0, match.start(part)) + 1
            found.append(
                Block(str(page), line, language, match[part], (match["needs"] or "").replace(",", " ").split())
            )
    return found


def pages_needing(package):
    return [page for page in PAGES if any(package in block.needs for block in blocks(page))]


def _is_met(need, package):
    """A missing GPU passes over the block. Anything else that is missing is up to `support.missing`."""
    from support import require_backend, require_package

    if need in LARGE_PACKAGES:
        return need == package
    devices = ferrule.devices()
    if need == "cuda" or ":" in need:
        return any(each["available"] and need in (each["backend"], each["name"]) for each in devices)
    if any(each["backend"] == need for each in devices):
        require_backend(need)
    else:
        require_package(need)
    return True


def _furnish(folder):
    from support import make_model, node, random

    nodes = [
        node("MatMul", "x w", "a", name="/encoder/MatMul"),
        node("Relu", "a", "b", name="/encoder/Relu"),
        node("MatMul", "b v", "c", name="/head/MatMul"),
        node("Softmax", "c", "y", name="/head/Softmax"),
    ]
    ports = [{name: (np.float32, ["batch", size])} for name, size in (("x", 4), ("y", 3))]
    model = make_model(nodes, *ports, {"w": random(4, 8), "v": random(8, 3)})
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    (folder / "examples").symlink_to(ROOT / "examples")
    (folder / "samples").mkdir()
    for rows in 1, 5:
        np.savez(folder / "samples" / f"{rows}.npz", x=random(rows, 4))


def run_page(page, folder, package=None, python=sys.executable):
    """Runs the blocks that need no large package; or those that need this one, or nothing. Returns their output."""
    chosen = [block for block in blocks(page) if not package or not block.needs or package in block.needs]
    chosen = [block for block in chosen if all(_is_met(need, package) for need in block.needs)]
    _furnish(folder)
    staged = Path(ferrule.__file__).parent
    programs = os.pathsep.join([str(staged / "bin"), str(Path(python).parent), os.environ["PATH"]])
    result = subprocess.run(
        [python, __file__],
        input=json.dumps([dataclasses.asdict(block) for block in chosen]),
        cwd=folder,
        env=os.environ | {"PATH": programs, "PYTHONPATH": str(staged.parent)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, f"{result.stdout}\n{result.stderr}"
    return result.stdout


# ---- In the page's own process ----


def _shell(script):
    script = 'ferrule() { python -m ferrule "$@"; }\n' + script  # the command that pip installs, which has `generate`
    subprocess.run(["bash", "-euo", "pipefail", "-c", script], check=True, stdin=subprocess.DEVNULL)


def _run_block(block, names):
    if block.language == "python":
        code = compile("\n" * (block.line - 1) + block.code, block.page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if inspect.iscoroutine(result := eval(code, names)):
            asyncio.run(result)
    elif block.language == "sh":
        _shell(block.code)
    elif block.language == "console":
        _shell("\n".join(re.findall(r"^\$ ((?:.*\\\n)*.*)", block.code, re.MULTILINE)))
    elif block.language == "c":
        Path("example.c").write_text(block.code)
        library = (Path(ferrule.__file__).parent / "bin" / "ferrule").resolve().parent
        flags = ["-std=c11", "-Wall", "-Werror", f"-I{ROOT}/include", f"-L{library}", f"-Wl,-rpath,{library}"]
        subprocess.run(["cc", *flags, "example.c", "-lferrule", "-o", "example"], check=True)
        _shell("./example")
    else:
        json.loads(block.code)


def main():
    feeds = [{"x": np.random.default_rng(rows).standard_normal((rows, 4), np.float32)} for rows in (2, 1, 5)]
    names = {"ferrule": ferrule, "np": np, "x": feeds[0]["x"], "feed": feeds[0], "feeds": feeds, "sample_feeds": feeds}
    names["__name__"] = "__main__"
    for block in [Block(**facts) for facts in json.load(sys.stdin)]:
        print(f"running {block.page}:{block.line}", file=sys.stderr, flush=True)
        _run_block(block, names)


if __name__ == "__main__":
    main()
