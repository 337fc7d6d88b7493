"""`ferrule explain --html`, read as text and laid out by a real browser."""

import html
import json
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import onnx
import pytest
from support import make_graph, make_model, missing, node, random, run_cli

import ferrule

X = {"x": (np.float32, ["batch", 8])}
MARKUP = [
    "<script>document.title='ran'</script>",
    "' onmouseover='alert(1)",
    '"><img src=x onerror=alert(1)>',
    "</title></svg></style><!--",
    "&lt; %s %n é漢",
]


class Page(HTMLParser):
    def __init__(self, model, folder, *flags):
        super().__init__()
        self.elements, self.rows, self.path = [], [], folder / "page.html"
        self._row = None
        onnx.save(model, source := folder / "<b>model.onnx")
        assert run_cli("explain", source, "--html", self.path, *flags).stdout == ""
        self.text = self.path.read_text()
        self.feed(self.text)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, attributes := dict(attributes)))
        if "row" in attributes.get("class", "").split():
            self._row = {"classes": attributes["class"].split(), "texts": []}
            self.rows.append(self._row)

    def handle_data(self, text):
        if self._row and text.strip():
            self._row["texts"].append(text.strip())

    def handle_endtag(self, tag):
        if tag == "div":
            self._row = None

    def nodes(self):
        return {row["texts"][1]: row for row in self.rows if "node" in row["classes"]}

    def edges(self):
        """Pairs of names, found by following the drawn curves to the rows where they end."""
        height = float(re.search(r"--row: ([\d.]+)px", self.text)[1])
        paths = [each["d"] for tag, each in self.elements if tag == "path" and "C" in each["d"]]
        ends = [[re.match(r"M\S+ ([\d.]+)", path)[1], *re.findall(r"C[^M]* ([\d.]+)", path)] for path in paths]
        names = [[self.rows[int(float(y) // height)]["texts"][1] for y in each] for each in ends]
        return {(source, reader) for source, *readers in names for reader in readers}


def residual_blocks(count):
    """Five nodes for each block, and a gate that every block reads."""
    nodes = [node("Sigmoid", "x", "gate", name="gate"), node("Neg", "x", "t0", name="first")]
    for i in range(count):
        nodes += [
            node("MatMul", f"t{i} w", f"a{i}", name=f"/block.{i}/MatMul"),
            node("Relu", f"a{i}", f"b{i}", name=f"/block.{i}/Relu"),
            node("Atan" if i % 20 == 0 else "Tanh", f"b{i}", f"c{i}", name=f"/block.{i}/Squash"),
            node("Mul", f"c{i} gate", f"d{i}", name=f"/block.{i}/Mul"),
            node("Add", f"t{i} d{i}", f"t{i + 1}", name=f"/block.{i}/Add"),
        ]
    return make_model(nodes, X, f"t{count}", {"w": random(8, 8)})


def marked_up():
    values = [f"{name}!" for name in MARKUP] + ["y"]
    nodes = [node("Atan", values[i : i + 1], values[i + 1 : i + 2], name=name) for i, name in enumerate(MARKUP)]
    return make_model(nodes, {values[0]: X["x"]}, "y")


def test_the_page_has_the_models_nodes_and_edges_and_the_reports_verdicts(tmp_path):
    model = residual_blocks(3)
    page = Page(model, tmp_path, "--exclude-ops", "Relu,Atan")
    report = ferrule.InferenceSession(model, exclude_ops="Relu,Atan").report()
    rows = page.nodes()
    assert sorted(rows) == sorted(each.name for each in model.graph.node)

    makers = {each.output[0]: each.name for each in model.graph.node} | {"x": "x"}
    wanted = {(makers[name], each.name) for each in model.graph.node for name in each.input if name in makers}
    assert page.edges() == wanted | {("/block.2/Add", "t3")}

    colours = []
    for segment in report["segments"]:
        (colour,) = {tuple(rows[name]["classes"][3:5]) for name in segment["nodes"]}
        colours.append((segment["device"], *colour))
    assert len({each[:2] for each in colours}) == len({each[1] for each in colours}) == 2
    assert len(set(colours[:6])) == 6

    assert {name for name, row in rows.items() if "refused" in row["classes"]} == {
        each["node"] for each in report["refusals"]
    }
    assert len(report["refusals"]) == 4
    for refusal in report["refusals"]:
        assert f"cpu: {refusal['reason']}" in rows[refusal["node"]]["texts"]
    assert "class=time" not in page.text


def test_times_appear_when_asked_for(tmp_path):
    page = Page(residual_blocks(2), tmp_path, "--times", "--shape", "batch=64", "--exclude-ops", "Atan")
    assert "on x [64, 8]" in page.text
    assert re.fullmatch(r"[\d.]+ [num]?s", page.nodes()["/block.0/Squash"]["texts"][-1])


def test_bodies_follow_the_graph(tmp_path):
    branches = {
        f"{role}_branch": make_graph([node(op, "x", role, name=f"in {role}")], {}, {role: X["x"]})
        for role, op in (("then", "Relu"), ("else", "Atan"))
    }
    model = make_model([node("If", "c", "y", name="choice", **branches)], X | {"c": np.array(True)}, "y x")
    page = Page(model, tmp_path, "--exclude-ops", "Atan")
    assert list(page.nodes()) == ["choice", "in then", "in else"]
    assert "refused" in page.nodes()["in else"]["classes"]
    assert ["else_branch of choice"] in [row["texts"] for row in page.rows]


def test_a_model_without_nodes_has_a_page(tmp_path):
    assert Page(make_model([], X, "x"), tmp_path, "--times").edges() == {("x", "x")}


def test_names_stay_text_and_the_page_refers_to_nothing_else(tmp_path):
    page = Page(marked_up(), tmp_path, "--times")
    assert list(page.nodes()) == MARKUP
    assert not {tag for tag, _ in page.elements} & {"script", "img", "link"}
    assert not [name for _, each in page.elements for name in each if name.startswith("on") or name == "src"]
    links = {each["href"] for _, each in page.elements if "href" in each}
    assert links <= {f"#{each['id']}" for _, each in page.elements if "id" in each}


def test_flags_that_cannot_be_met(tmp_path):
    onnx.save(marked_up(), model := tmp_path / "model.onnx")
    assert "--html" in run_cli("explain", model, "--times", expect=2).stderr
    assert "--times" in run_cli("explain", model, "--html", tmp_path / "a.html", "--seed", 1, expect=2).stderr
    assert "overwrite" in run_cli("explain", model, "--html", model, expect=2).stderr
    run_cli("explain", model, "--html", tmp_path / "no" / "a.html", expect=6)


MEASURE = """
<meta charset=utf-8><iframe src=page.html width=1280 height=800 onload="
  const page = this.contentDocument, box = element => element.getBoundingClientRect();
  const rows = [...page.querySelectorAll('.row.node')], dots = [...page.querySelectorAll('#lanes circle:not(.port)')];
  document.body.textContent = JSON.stringify({
    title: page.title,
    names: rows.map(row => row.children[1].textContent),
    cut: rows.filter(row => row.children[1].scrollWidth > row.children[1].clientWidth).length,
    astray: rows.filter((row, i) => box(dots[i]).top < box(row).top || box(dots[i]).bottom > box(row).bottom
                                 || box(dots[i]).right > box(row.children[0]).left).length,
    colours: new Set(dots.map(dot => getComputedStyle(dot).fill)).size,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth})"></iframe>
"""


def in_browser(page):
    """Chromium probes the network whatever its flags say, so it runs in a namespace that has none."""
    browser = shutil.which("chromium") or missing("chromium is not installed")
    offline = ["unshare", "--map-root-user", "--net"]
    if subprocess.run([*offline, "true"], check=False).returncode:
        missing("network namespaces are not allowed")
    (frame := page.path.with_name("frame.html")).write_text(MEASURE)
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--allow-file-access-from-files", "--dump-dom"]
    command = [*offline, browser, *flags, f"--user-data-dir={frame.with_name('profile')}", frame.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))


@pytest.mark.parametrize("model", [marked_up(), residual_blocks(400)], ids=["markup", "2000 nodes"])
def test_in_a_browser_every_name_is_whole_and_beside_its_dot(model, tmp_path):
    seen = in_browser(Page(model, tmp_path, "--times", "--exclude-ops", "Atan"))
    assert sorted(seen["names"]) == sorted(each.name for each in model.graph.node)
    assert seen["title"].startswith("<b>model.onnx")
    assert (seen["astray"], seen["overflow"]) == (0, 0)
    if len(seen["names"]) > 2000:
        assert (seen["cut"], seen["colours"]) == (0, 6)
