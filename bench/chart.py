"""Charts of speed-ups, as SVG."""

import math
from dataclasses import dataclass
from html import escape
from pathlib import Path

PEERS = {"over ONNX Runtime": "#2a6fbb", "over OpenVINO": "#e08a1e"}
WIDTH, LEFT, RIGHT, TOP, ROW, BAR = 760, 170, 60, 56, 36, 13
RUNTIMES = {"Ferrule": "#1b8a4b", "ONNX Runtime": "#2a6fbb", "OpenVINO": "#e08a1e"}
PANEL_WIDTH, PANEL_HEIGHT, PLOT_WIDTH, PLOT_HEIGHT = 380, 290, 295, 220
LEAST_ERROR = 1e-5  # smaller errors are drawn here


def text(x: int, y: int, words: str, anchor: str = "start", colour: str = "black") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'


def save(path: Path, height: int, parts: list[str]) -> None:
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif"'
    background = f'<rect width="{WIDTH}" height="{height}" fill="white"/>'
    path.write_text("\n".join([f'{head} font-size="12">', background, *parts, "</svg>\n"]))


def write_chart(path: Path, title: str, speed_ups: dict[str, tuple[float, float]]) -> None:
    """Bars start at 1x, on a logarithmic scale, so that a loss points the other way."""
    ratios = [ratio for pair in speed_ups.values() for ratio in pair]
    low, high = math.log(min(0.95, *ratios)), math.log(max(1.5, *ratios))
    bottom = TOP + ROW * len(speed_ups)

    def position(ratio: float) -> int:
        return round(LEFT + (math.log(ratio) - low) / (high - low) * (WIDTH - LEFT - RIGHT))

    parts = [text(12, 26, title)]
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
    save(path, bottom + 30, parts)


@dataclass
class Point:
    name: str  # a runtime, then a setting
    error: float
    speed_up: float


def scatter_panel(left: int, top: int, title: str, points: list[Point]) -> list[str]:
    highest, bottom = math.ceil(max(point.speed_up for point in points)), top + PLOT_HEIGHT

    def across(error: float) -> int:
        return round(left + PLOT_WIDTH * (1 - math.log(min(max(error, LEAST_ERROR), 1)) / math.log(LEAST_ERROR)))

    def up(speed_up: float) -> int:
        return round(bottom - PLOT_HEIGHT * speed_up / highest)

    parts = [text(left, top - 10, title)]
    for power in range(round(math.log10(LEAST_ERROR)), 1):
        x = across(10**power)
        parts += [f'<path d="M{x} {top}V{bottom}" stroke="#e4e4e4"/>', text(x, bottom + 16, f"1e{power}", "middle")]
    for ratio in range(highest + 1):
        y = up(ratio)
        parts += [f'<path d="M{left} {y}h{PLOT_WIDTH}" stroke="#e4e4e4"/>', text(left - 8, y + 4, f"{ratio}x", "end")]
    labels: list[tuple[int, int]] = []
    for point in sorted(points, key=lambda point: -point.speed_up):
        runtime = next(name for name in RUNTIMES if point.name.startswith(name))
        x, y, colour = across(point.error), up(point.speed_up), RUNTIMES[runtime]
        line = y + 4
        while any(abs(x - other) < 55 and abs(line - taken) < 11 for other, taken in labels):
            line += 2
        labels.append((x, line))
        setting = point.name.removeprefix(runtime).strip().replace("within ", "≤").replace("int8, ", "")
        parts += [f'<circle cx="{x}" cy="{y}" r="4" fill="{colour}"/>', text(x + 7, line, setting, colour=colour)]
    return parts


def write_scatter(path: Path, panels: dict[str, list[Point]]) -> None:
    """A panel for each model, with the error across on a logarithmic scale, and the speed-up upwards."""
    parts = [text(12, 22, "Speed over the best peer's float32, against the worst relative error")]
    for i, (runtime, colour) in enumerate(RUNTIMES.items()):
        parts += [f'<circle cx="{440 + 110 * i}" cy="18" r="4" fill="{colour}"/>', text(448 + 110 * i, 22, runtime)]
    for i, (title, points) in enumerate(panels.items()):
        parts += scatter_panel(40 + PANEL_WIDTH * (i % 2), 64 + PANEL_HEIGHT * (i // 2), title, points)
    save(path, 30 + PANEL_HEIGHT * math.ceil(len(panels) / 2), parts)
