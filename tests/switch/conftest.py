"""The packages, the inputs and the Python without ONNX Runtime that the tests need. Each is made once, and kept."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
sys.path += [str(ROOT / folder) for folder in ("tests/models", "tests/python", "bench", "build/python")]


def pytest_configure(config):
    config.addinivalue_line("markers", "small: needs no PyTorch, and runs in CI")


def _installed(list_name):
    """A folder with the packages of the list, installed again if that has changed."""
    from catalogue import MODELS_DIR

    requirements, folder = HERE / list_name, MODELS_DIR / f"switch-{list_name.removesuffix('.txt')}"
    record = folder / "installed.txt"
    if not record.exists() or record.read_text() != requirements.read_text():
        shutil.rmtree(folder, ignore_errors=True)
        flags = ["--quiet", "--no-compile", "--no-deps", "--target", folder]
        subprocess.run([sys.executable, "-m", "pip", "install", *flags, "-r", requirements], check=True)
        shutil.copyfile(requirements, record)
    return folder


@pytest.fixture(scope="session")
def small_packages():
    return [_installed("requirements.txt")]


@pytest.fixture(scope="session")
def all_packages(small_packages):
    return [_installed("more-requirements.txt"), *small_packages]


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    """The folder in which the programs run."""
    import samples
    import skimage
    from huggingface_hub import hf_hub_download
    from programs import MINILM

    folder = tmp_path_factory.mktemp("inputs")
    (folder / "minilm/onnx").mkdir(parents=True)
    for name in "onnx/model.onnx", "config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json":
        os.symlink(hf_hub_download(MINILM, name), folder / "minilm" / name)
    for ending in "", ".json":
        os.symlink(hf_hub_download("rhasspy/piper-voices", samples.VOICE + ending), folder / f"voice.onnx{ending}")
    shutil.copy(Path(skimage.data_dir, "astronaut.png"), folder)
    np.save(folder / "speech.npy", samples.speech())
    return folder


@pytest.fixture(scope="session")
def python_without_onnxruntime(tmp_path_factory):
    from switch_support import python_without

    return python_without(tmp_path_factory.mktemp("without"), "onnxruntime")
