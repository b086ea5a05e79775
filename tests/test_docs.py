"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCES = ".py", ".yaml"


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def case(page):
    marks = [pytest.mark.cuda] * ('"cuda"' in "".join(blocks(page)))
    return pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", list(map(case, filter(blocks, PAGES))))
def test_a_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    namespace = {"__name__": "manual"}
    for block in blocks(page):
        exec(compile(block, page.name, "exec"), namespace)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """The names that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    return re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    assert [link for link in links(page) if not leads_somewhere(page, link)] == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in links(PAGES[0])}
    assert [page.name for page in PAGES[1:] if page not in linked] == []


def test_the_pages_that_code_cites_exist():
    folders = "rb_torchrl", "benchmarks", "configs", "examples"
    files = [f for name in folders for f in (ROOT / name).rglob("*") if f.suffix in SOURCES]
    cited = {page for file in files for page in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert [page for page in cited if not (ROOT / page).exists()] == []
