"""Every link in the manual, and every mention of a page in the source, leads somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = sorted(ROOT.glob("docs/*.md"))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)


def anchors(page):
    """The ids that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path if path else page), anchor


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.name)
def test_each_link_leads_to_one_place(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchors(target).count(anchor) == 1, f"{target.name}#{anchor}"


def test_the_readme_lists_every_page():
    assert set(PAGES) <= {target for target, _ in links(README)}


def test_the_source_names_only_pages_that_exist():
    folders = ("protocol", "client", "engine", "llama_installer")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*.py")]
    names = {name for f in files for name in re.findall(r"docs/[\w-]+\.md", f.read_text("utf-8"))}
    assert names
    assert {ROOT / name for name in names} <= set(PAGES)
