"""Prints what two unchanged packages answer, as JSON, on the runtime that the argument names."""

import io
import json
import sys
import zipfile
from pathlib import Path

runtime = sys.modules["onnxruntime"] = __import__(sys.argv[1])
sessions = []


class WatchedSession(runtime.InferenceSession):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        sessions.append(self)


def file_types():
    from magika import Magika

    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr(zipfile.ZipInfo("notes.txt"), "Rain again.\n" * 200)
    records = json.dumps([{"name": f"ferry {i}", "leaves": i % 24} for i in range(50)], indent=2)
    magika = Magika()
    results = map(magika.identify_bytes, [Path(__file__).read_bytes(), records.encode(), archive.getvalue()])
    return [(str(result.output.label), result.score) for result in results]


def printed_lines(lines):
    import numpy as np
    from PIL import Image, ImageDraw
    from rapidocr import RapidOCR

    page = Image.new("RGB", (640, 64 * len(lines) + 32), "white")
    for row, line in enumerate(lines):
        ImageDraw.Draw(page).text((16, 24 + 64 * row), line, "black", font_size=32)
    result = RapidOCR()(np.array(page))
    return list(zip(result.txts, map(float, result.scores), strict=True))


runtime.InferenceSession = WatchedSession
answers = {"magika": file_types(), "rapidocr": printed_lines(sys.argv[2:])}
runs = [session.stats()["runs"] for session in sessions if hasattr(session, "stats")]
print(
    json.dumps(answers | {"runs": runs, "loaded_onnxruntime": "/onnxruntime/" in Path("/proc/self/maps").read_text()})
)
