"""A bar chart of speed-ups, as SVG."""

import math
from html import escape
from pathlib import Path

PEERS = {"over ONNX Runtime": "#2a6fbb", "over OpenVINO": "#e08a1e"}
WIDTH, LEFT, RIGHT, TOP, ROW, BAR = 760, 170, 60, 56, 36, 13


def write_chart(path: Path, title: str, speed_ups: dict[str, tuple[float, float]]) -> None:
    """Bars start at 1x, on a logarithmic scale, so that a loss points the other way."""
    ratios = [ratio for pair in speed_ups.values() for ratio in pair]
    low, high = math.log(min(0.95, *ratios)), math.log(max(1.5, *ratios))
    bottom = TOP + ROW * len(speed_ups)

    def position(ratio: float) -> int:
        return round(LEFT + (math.log(ratio) - low) / (high - low) * (WIDTH - LEFT - RIGHT))

    def text(x: int, y: int, words: str, anchor: str = "start") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'

    parts = [f'<rect width="{WIDTH}" height="{bottom + 30}" fill="white"/>', text(12, 26, title)]
    for i, (label, colour) in enumerate(PEERS.items()):
        parts += [f'<rect x="{400 + 180 * i}" y="15" width="{BAR}" height="{BAR}" fill="{colour}"/>']
        parts += [text(420 + 180 * i, 26, label)]
    even = position(1)
    for row, (name, pair) in enumerate(speed_ups.items()):
        parts.append(text(LEFT - 10, TOP + ROW * row + BAR + 4, name, "end"))
        for i, (ratio, colour) in enumerate(zip(pair, PEERS.values(), strict=True)):
            (start, end), y = sorted((even, position(ratio))), TOP + ROW * row + BAR * i
            parts.append(f'<rect x="{start}" y="{y}" width="{end - start}" height="{BAR - 1}" fill="{colour}"/>')
            parts.append(text(end + 5, y + BAR - 2, f"{ratio:.2f}x"))
    parts += [f'<path d="M{even} {TOP - 8}V{bottom}" stroke="black"/>', text(even, bottom + 16, "1x", "middle")]
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 30}" font-family="sans-serif"'
    path.write_text("\n".join([f'{head} font-size="12">', *parts, "</svg>\n"]))
