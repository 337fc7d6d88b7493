"""Text generation with a trained model, beside ONNX Runtime, onnxruntime-genai and llama.cpp.

speed    Tokens a second for a prompt of 512, and for decoding after 128 and 2,048 tokens, and the whole process's peak
         memory. Decoding is the median step, with the Python call and the choice of a token, which llama-bench does
         without. `Same` counts the first greedy tokens that agree with ONNX Runtime's. llama.cpp takes part if
         llama-bench and llama-quantize are on the PATH; build them natively.
error    The KL divergence of each quantised form from the float32 model. It fails if a 4-bit form's is past 1.05x
         ONNX Runtime's. At 8 bits the ratio is only shown, since ties in rounding move it by more than that.
memory   What one Attention node needs beyond its inputs and output, against the length.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import resource
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

import language_models
import numpy as np
from contest import Contestant, frozen_process, status_mib
from decoding import Decoder, Genai, OurGenerator, RunLoop, greedy, kl_divergence, log_probabilities

PROMPT, CONTEXTS, STEPS, BATCH = 512, (128, 2048), 32, 4
KL_TOKENS, KL_FACTOR = 512, 1.05
ATTENTION_LENGTHS, HEADS, HEAD_SIZE = (1024, 2048, 4096, 8192), 4, 64
ATTENTION_FORMS: dict[str, dict[str, Any]] = {
    "causal": {"is_causal": 1},
    "capped": {"softcap": 30.0},
    "causal and capped": {"is_causal": 1, "softcap": 30.0},
}

ROOM = CONTEXTS[-1] + 2 * STEPS
GENERATOR, ORACLE, LLAMA = "`ferrule.Generator`", "ONNX Runtime, a loop over `run`", "llama.cpp"
DECODERS: dict[str, Callable[[Path, int], Decoder]] = {
    GENERATOR: OurGenerator,
    "Ferrule, a loop over `run`": lambda *where: RunLoop(importlib.import_module("ferrule"), *where),
    ORACLE: lambda *where: RunLoop(importlib.import_module("onnxruntime"), *where),
    "onnxruntime-genai": lambda folder, threads: Genai(folder, threads, ROOM, plugin=False),
    "onnxruntime-genai with the plug-in": lambda folder, threads: Genai(folder, threads, ROOM, plugin=True),
}


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


# ---- Speed ----


def seconds(function: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def steps_a_second(step: Callable[[], object]) -> float:
    return 1 / median(seconds(step) for _ in range(STEPS))


def decoder_turn(decoder: Decoder, text: list[int]) -> list[float]:
    """The rates for the prompt and at each context."""
    rates = []
    for context in CONTEXTS:
        decoder.restart()
        times = [seconds(decoder.read, text[at : min(at + PROMPT, context)]) for at in range(0, context, PROMPT)]
        rates.append(steps_a_second(decoder.step))
    return [PROMPT / times[0], *rates]


def llama_turn(model: Path, threads: int) -> list[float]:
    """Each figure is the better of those with and without its flash attention."""
    tests = [["-p", PROMPT, "-n", 0], *(["-p", 0, "-n", STEPS, "-d", context] for context in CONTEXTS)]

    def rate(test: list[object], flash: int) -> float:
        command = ["llama-bench", "-m", model, "-t", threads, "-fa", flash, "-r", 1, "-o", "json", *test]
        return float(json.loads(subprocess.check_output([*map(str, command)]))[0]["avg_ts"])

    return [max(rate(test, 0), rate(test, 1)) for test in tests]


def batch_rates(ours: OurGenerator, text: list[int]) -> tuple[float, float]:
    """Tokens a second for one sequence, and for several together that differ in their text and their length."""
    sequences = [ours.generator.start() for _ in range(1 + BATCH)]
    for row, sequence in enumerate(sequences):
        sequence.append(text[row:][: CONTEXTS[0] + 5 * row])
    alone, *together = sequences
    return steps_a_second(alone.next), BATCH * steps_a_second(lambda: ours.generator.next(together))


def compete(contestant: Contestant, model: Path, threads: int, cache: str, referee: Connection) -> None:
    """Sends the rates of each turn, and at last the peak MiB, some greedy tokens, and Generator's batch rates."""
    os.environ["FERRULE_CACHE_DIR"] = cache
    text = contestant.options["text"]
    if contestant.runtime == LLAMA:
        referee.send(None)
        while referee.recv():
            referee.send(llama_turn(model, threads))
        referee.send((resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024, [], []))
        return
    decoder = DECODERS[contestant.runtime](model, threads)
    tokens = greedy(decoder, text[: CONTEXTS[0]], STEPS)
    referee.send(None)
    while referee.recv():
        referee.send(decoder_turn(decoder, text))
    peak_mib = status_mib("VmHWM")
    referee.send(
        (peak_mib, tokens, [batch_rates(decoder, text) for _ in range(5) if isinstance(decoder, OurGenerator)])
    )


def speed(args: argparse.Namespace, form: str) -> None:
    folder = language_models.onnx_form(args.folder, args.model, form)
    text = language_models.english(language_models.source(args.folder, args.model), CONTEXTS[-1])
    is_genai = (folder / "genai_config.json").exists()
    models = {name: folder for name in DECODERS if is_genai or "genai" not in name}
    if form in language_models.GGUF_TYPES and shutil.which("llama-bench") and shutil.which("llama-quantize"):
        models[LLAMA] = in_new_process(language_models.gguf_form, args.folder, args.model, form)
    names = list(models)
    turns: dict[str, list[list[float]]] = {name: [] for name in names}
    with ExitStack() as stack:
        ask = {
            name: stack.enter_context(frozen_process(Contestant(name, {"text": text}), model, args.threads, compete))
            for name, model in models.items()
        }
        for first in range(args.rounds):
            for name in np.roll(names, -first):
                turns[name].append(ask[name](True))
        endings = {name: ask[name](False) for name in names}

    print(f"\n| {form} | Prompt of {PROMPT} | Decoding at {CONTEXTS[0]} | At {CONTEXTS[1]:,} | Peak MiB | Same |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, (peak_mib, tokens, _) in endings.items():
        rates = " | ".join(f"{rate:,.0f}" for rate in np.median(turns[name], axis=0))
        same = np.argmin([*np.equal(tokens, endings[ORACLE][1]), False]) if tokens else ""
        print(f"| {name} | {rates} | {peak_mib:,.0f} | {same} |")
    batches = endings[GENERATOR][2]
    rate, ratio = median(several for _, several in batches), median(several / one for one, several in batches)
    print(f"\n{BATCH} sequences together: {rate:,.0f} tokens a second, which is {ratio:.2f}x one.", flush=True)


# ---- Error ----


def error(args: argparse.Namespace) -> bool:
    """Says whether every 4-bit form is within the bound."""
    text = language_models.english(language_models.source(args.folder, args.model), KL_TOKENS)

    def expectations(name: str, form: str) -> Any:
        folder = language_models.onnx_form(args.folder, args.model, form)
        return log_probabilities(DECODERS[name](folder, args.threads), text)

    exact, ratios = expectations(ORACLE, "genai-fp32"), []
    print("\n| KL divergence from float32 | Ferrule | ONNX Runtime | Ratio |\n|---|--:|--:|--:|")
    for form in args.forms:
        if not form.endswith("fp32"):
            ours, theirs = (kl_divergence(exact, expectations(name, form)) for name in (GENERATOR, ORACLE))
            if form.endswith("4"):
                ratios.append(ours / theirs)
            print(f"| {form} | {ours:.4f} | {theirs:.4f} | {ours / theirs:.3f} |", flush=True)
    return all(ratio <= KL_FACTOR for ratio in ratios)


# ---- Memory against length ----


def attention_mib(runtime: str, attributes: dict[str, Any], length: int, threads: int) -> float:
    from onnx import TensorProto, helper

    os.environ["FERRULE_CACHE_DIR"] = ""
    shape = (1, HEADS, length, HEAD_SIZE)
    *inputs, output = (helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in "qkvy")
    graph = helper.make_graph([helper.make_node("Attention", list("qkv"), ["y"], **attributes)], "g", inputs, [output])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11)
    package = importlib.import_module(runtime)
    settings = package.SessionOptions()
    settings.intra_op_num_threads = threads
    session = package.InferenceSession(model.SerializeToString(), settings)
    feed = {name: np.random.default_rng(0).standard_normal(shape, np.float32) for name in "qkv"}
    before = status_mib("VmRSS")
    (y,) = session.run(None, feed)
    return float(status_mib("VmHWM") - before - y.nbytes / 2**20)


def memory(args: argparse.Namespace) -> None:
    lengths = " | ".join(f"{length:,}" for length in ATTENTION_LENGTHS)
    print(f"\n| MiB for {HEADS} heads of {HEAD_SIZE} | Runtime | {lengths} |")
    print("|---|---|" + "--:|" * len(ATTENTION_LENGTHS))
    for form, attributes in ATTENTION_FORMS.items():
        for runtime in "ferrule", "onnxruntime":
            sizes = [in_new_process(attention_mib, runtime, attributes, n, args.threads) for n in ATTENTION_LENGTHS]
            print(f"| {form} | {runtime} | {' | '.join(f'{size:,.1f}' for size in sizes)} |", flush=True)


def main() -> None:
    zoo = Path(os.environ.get("FERRULE_ZOO", Path(__file__).parents[1] / "build" / "zoo"))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--parts", nargs="+", choices=["speed", "error", "memory"], default=["speed", "error", "memory"]
    )
    parser.add_argument("--model", default=language_models.SMOLLM2, help="on the Hugging Face Hub (%(default)s)")
    parser.add_argument("--folder", type=Path, help="where its forms are kept (beside the zoo)")
    parser.add_argument(
        "--forms", nargs="+", default=["genai-int4"], help="genai-int4, genai-int8, genai-fp32, or an export in FOLDER"
    )
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    args.folder = args.folder or zoo.with_name(f"{zoo.name}-language") / args.model.replace("/", "--")
    if "speed" in args.parts:
        for form in args.forms:
            speed(args, form)
    is_close = "error" not in args.parts or error(args)
    if "memory" in args.parts:
        memory(args)
    if not is_close:
        sys.exit(f"a KL divergence is more than {KL_FACTOR}x ONNX Runtime's")


if __name__ == "__main__":
    main()
