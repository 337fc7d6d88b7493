"""Folders of trained models that generate text, as onnxruntime-genai's builder and optimum write them.

Each is made once, in the folder that FERRULE_MODELS_DIR names.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import language_models
from catalogue import MODELS_DIR

OPTIMUM_EXPORTS = {
    "distilgpt2": ("distilbert/distilgpt2", "text-generation-with-past"),
    "t5-small": ("google-t5/t5-small", "text2text-generation-with-past"),
    "whisper-tiny": ("openai/whisper-tiny", "automatic-speech-recognition-with-past"),
}
# What `optimum-cli export onnx` does, less its slow comparison with PyTorch.
OPTIMUM_SCRIPT = """
import sys
from optimum.exporters.onnx import main_export
repository, task, folder = sys.argv[1:]
main_export(repository, folder, task=task, do_validation=False, library_name="transformers", framework="pt")
"""


def smollm2(form):
    """`form` is "source", or one such as "genai-int4"."""
    if form == "source":
        return language_models.source(MODELS_DIR / "smollm2", language_models.SMOLLM2)
    return language_models.onnx_form(MODELS_DIR / "smollm2", language_models.SMOLLM2, form)


def _make_once(folder, command, **environment):
    """Runs a command that fills the folder which is added as its last argument."""
    if not folder.exists():
        partial = folder.with_name(f"{folder.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        subprocess.run([*command, partial], check=True, env=os.environ | environment)
        partial.rename(folder)
    return folder


def optimum(name):
    folder, (repository, task) = MODELS_DIR / f"{name}-optimum", OPTIMUM_EXPORTS[name]
    if folder.exists():
        return folder
    requirements = Path(__file__).with_name("optimum-requirements.txt")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--no-deps", "-r", requirements]
    packages = _make_once(MODELS_DIR / "optimum-packages", [*install, "--target"])
    return _make_once(folder, [sys.executable, "-c", OPTIMUM_SCRIPT, repository, task], PYTHONPATH=str(packages))
