"""Stock ONNX Runtime with Ferrule's plug-in, against Ferrule by itself and ONNX Runtime by itself.

`ratio` is the plug-in's time over Ferrule's own, and `speed-up` is ONNX Runtime's over the plug-in's. `host` counts
the nodes that were left to ONNX Runtime. It fails if an answer differs from ONNX Runtime's, or if the plug-in took
nothing.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from contest import Contestant, Feed, Opened, contest, parse_contest

TOLERANCE = 1e-4
# Both compile at the first run, and write nothing in the background while they are timed.
OPTIONS = {"compile_mode": "strict", "cache_dir": ""}


class Hosted(Contestant):
    def open(self, model: Path, threads: int, feed: Feed) -> Opened:
        import onnxruntime

        import ferrule

        name = ferrule.ort.get_ep_name()
        onnxruntime.register_execution_provider_library("ferrule", ferrule.ort.get_library_path())
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = threads
        settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == name]
        settings.add_provider_for_devices(devices, self.options | {"threads": str(threads)})
        session = onnxruntime.InferenceSession(model, settings)

        def facts() -> dict[str, Any]:
            is_ours = Counter(part.ep_name == name for part in session.get_provider_graph_assignment_info())
            return {"groups": is_ours[True], "host": is_ours[False]}

        return Opened(lambda feed: session.run(None, feed), facts=facts)


def compare(folder: Path, threads: int, rounds: int) -> bool:
    """Prints a row, and says whether the plug-in gave the right answers."""
    contestants = {
        "plug-in": Hosted("onnxruntime", OPTIONS),
        "ferrule": Contestant("ferrule", OPTIONS),
        "onnxruntime": Contestant("onnxruntime"),
    }
    hosted, own, stock = contest(contestants, folder, threads, rounds).values()
    error = hosted.error(stock)
    print(
        f"{folder.name:22}{hosted.milliseconds():10.3f}{own.milliseconds():10.3f}{own.speed_up(hosted):7.2f}"
        f"{stock.milliseconds():13.3f}{hosted.speed_up(stock):10.2f}{error:9.0e}{hosted.facts['groups']:8}"
        f"{hosted.facts['host']:6}{hosted.first_seconds:9.2f}{hosted.peak_mib:10.0f}",
        flush=True,
    )
    return error <= TOLERANCE and hosted.facts["groups"] > 0


def main() -> None:
    arguments = parse_contest(argparse.ArgumentParser(description=__doc__))
    print(
        f"{'model':22}{'ms':>10}{'ferrule':>10}{'ratio':>7}{'onnxruntime':>13}{'speed-up':>10}{'error':>9}"
        f"{'groups':>8}{'host':>6}{'first s':>9}{'peak MiB':>10}"
    )
    wrong = [name for name in arguments.names if not compare(arguments.zoo / name, arguments.threads, arguments.rounds)]
    if wrong:
        sys.exit(f"wrong answers, or nothing taken: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
