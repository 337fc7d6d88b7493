"""Checks which folder includes which, and prints each #include that breaks the rules below."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')

# Each folder of src may include those before it.
LAYERS = [
    f"src/{name}"
    for name in [
        "base",
        "graph",
        "onnx",
        "ops",
        "passes",
        "rewrites",
        "padding",
        "pipeline",
        "backend",
        "choices",
        "partition",
        "cache",
        "batch",
        "session",
        "bundle",
        "precision",
        "report",
        "generate",
        "host",
    ]
]
# A built-in backend may see the compiler up to the backend interface, and never the cache or a session.
MIDDLE = LAYERS[: LAYERS.index("src/backend") + 1]

# Every folder may also include its own headers, and the public ones.
ALLOWED = {
    **{layer: LAYERS[:index] for index, layer in enumerate(LAYERS)},
    "backends/reference": MIDDLE,
    "backends/cpu": MIDDLE,
    "backends/gpu": MIDDLE,
    "backends/cuda": [*MIDDLE, "backends/gpu", "backends/vendor"],
    "backends/opencl": [*MIDDLE, "backends/gpu", "backends/vendor"],
    "backends/vendor": [],
    "backends/openvino": ["backends/vendor"],
    "backends/onnxruntime": ["backends/vendor"],
    "include": [],
    # The tool compiles a few of their files itself, and can link no others; see cli/CMakeLists.txt.
    "cli": ["src/base", "src/graph"],
    "python": [],
    "integrations": ["backends/vendor"],
    "examples": [],
    "bench": LAYERS,
    "tests": LAYERS,
}


def folder_of(path: Path) -> str:
    parts = path.relative_to(ROOT).parts
    return "/".join(parts[:2]) if parts[0] in ("src", "backends") else parts[0]


def included_folders(source: Path) -> Iterator[tuple[int, str]]:
    """Gives the line and the folder of each header that the compiler would find in this project."""
    for number, line in enumerate(source.read_text().splitlines(), 1):
        if match := INCLUDE.match(line):
            places = (base / match[1] for base in (source.parent, ROOT / "src", ROOT / "backends"))
            if header := next((place for place in places if place.is_file()), None):
                yield number, folder_of(header.resolve())


def faults() -> Iterator[str]:
    for top in sorted({folder.split("/")[0] for folder in ALLOWED}):
        for source in sorted((ROOT / top).rglob("*.[ch]")):
            own, name = folder_of(source), source.relative_to(ROOT)
            if own not in ALLOWED:
                yield f"{name}: {own} has no rule in scripts/check_layers.py"
                continue
            for number, folder in included_folders(source):
                if folder not in (own, "include", *ALLOWED[own]):
                    yield f"{name}:{number}: {own} may not include {folder}"


if __name__ == "__main__":
    sys.exit("\n".join(faults()) or 0)
