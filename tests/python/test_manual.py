"""The manual's examples run, and its links lead somewhere."""

import re

import manual
import pytest
from support import ROOT


def name(page):
    return str(page.relative_to(ROOT))


def links(page):
    return [
        each for each in re.findall(r"\]\(([^)\s]+)\)", manual.BLOCK.sub("", page.read_text())) if "://" not in each
    ]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", manual.BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in manual.PAGES if manual.blocks(page)], ids=name)
def test_examples(page, tmp_path):
    manual.run_page(page, tmp_path)


def test_links():
    broken = []
    for page in manual.PAGES:
        for link in links(page):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{name(page)}: {link}")
    assert broken == []


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    assert {page.name for page in index.parent.glob("*.md")} - {index.name, *links(index)} == set()


@pytest.mark.parametrize(
    ("language", "code"),
    [("python", "1 / 0"), ("sh", "false | true"), ("console", "$ false"), ("c", "int main(void) { return 1; }")],
)
def test_a_wrong_example_fails(language, code, tmp_path):
    (page := tmp_path / "page.md").write_text(
        f"<!-- not run: why -->\n```json\n{{\n```\n\n```{language}\n{code}\n```\n"
    )
    with pytest.raises(AssertionError, match=r"page\.md:7"):
        manual.run_page(page, tmp_path)
