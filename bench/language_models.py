"""Makes the forms of a trained language model that generate.py times and tests/models checks.

They lie side by side in one folder: `source` as it is published, `genai-int4`, `genai-int8` and `genai-fp32` from
onnxruntime-genai's model builder, and GGUF files for llama.cpp.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# llama.cpp's counterpart of each form.
GGUF_TYPES = {"genai-int4": "Q4_0", "genai-int8": "Q8_0", "genai-fp32": "F32"}


def source(folder: Path, repository: str) -> Path:
    if not (folder / "source").exists():
        from huggingface_hub import snapshot_download

        snapshot_download(repository, local_dir=folder / "source.partial", allow_patterns=["*.json", "*.safetensors"])
        (folder / "source.partial").rename(folder / "source")
    return folder / "source"


def onnx_form(folder: Path, repository: str, form: str) -> Path:
    """A folder that is there already is used as it is, whatever its name."""
    if not (folder / form).exists():
        original = source(folder, repository)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "--execution_provider", "cpu"]
            command += ["--input", str(original), "--output", f"{scratch}/model", "--cache_dir", f"{scratch}/cache"]
            command += ["--precision", form.removeprefix("genai-")]
            command += ["--extra_options", "accuracy_level=4", "prune_lm_head=true", "hf_token=false"]
            subprocess.run(command, check=True, stdout=sys.stderr)
            Path(scratch, "model").rename(folder / form)
    return folder / form


def _write_timing_gguf(original: Path, target: Path) -> None:
    """A model of the Llama family, for timing only. It has no vocabulary, since llama-bench feeds random tokens, and
    the rows of its queries and keys are not put in the order in which llama.cpp rotates them."""
    import gguf
    from safetensors.torch import load_file

    config = json.loads((original / "config.json").read_text())
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    their_names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for shard in sorted(original.glob("*.safetensors")):
        for name, weight in load_file(shard).items():
            writer.add_tensor(f"{their_names[name.removesuffix('.weight')]}.weight", weight.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gguf_form(folder: Path, repository: str, form: str) -> Path:
    """It needs llama.cpp's llama-quantize on the PATH."""
    target = folder / f"{GGUF_TYPES[form]}.gguf"
    if not target.exists():
        original = source(folder, repository)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            floats, result = Path(scratch, "floats.gguf"), Path(scratch, "result.gguf")
            _write_timing_gguf(original, floats)
            subprocess.run(["llama-quantize", floats, result, target.stem], check=True, stdout=sys.stderr)
            result.rename(target)
    return target


def english(folder: Path, count: int) -> list[int]:
    """The first tokens of the Apache licence, a text that never changes, by the tokenizer in `folder`."""
    from tokenizers import Tokenizer

    words = (Path(__file__).parents[1] / "LICENSE").read_text().split()
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(" ".join(words * 2)).ids
    return list(tokens[:count])
