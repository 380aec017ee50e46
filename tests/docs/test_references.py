"""Every link, path and setting in the repository's Markdown files refers to something that exists."""

import re
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
PATH = re.compile(r"[\w.-]+(/[\w.-]+)*/?")
SETTING = re.compile(r"\bREFAB_[A-Z_]*[A-Z]\b")

TOP_FOLDERS = ("apps", "benchmarks", "deploy", "docs", "examples", "libs", "services", "tests", "tools")
MADE_BY_A_DEPLOYMENT = "deploy/secrets"

FILES = [
    str(file.relative_to(ROOT))
    for file in sorted([*ROOT.glob("*.md"), *(file for folder in TOP_FOLDERS for file in (ROOT / folder).rglob("*"))])
    if file.is_file() and "__pycache__" not in file.parts
]
PAGES = [name for name in FILES if name.endswith(".md")]


@cache
def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def inline_tokens(page):
    return [child for token in tokens(page) for child in token.children or []]


def anchors(page):
    """The anchors that GitHub gives the headings. A repeated one gets a number."""
    found = []
    for opening, heading in zip(tokens(page), tokens(page)[1:], strict=False):
        if opening.type == "heading_open":
            text = "".join(child.content for child in heading.children)
            found.append(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-"))
    return {f"{name}-{found[:at].count(name)}" if name in found[:at] else name for at, name in enumerate(found)}


def broken_links(page):
    broken = []
    for token in inline_tokens(page):
        link = token.attrs.get("href") or token.attrs.get("src")
        if not link or urlsplit(link).scheme:
            continue
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            broken.append(link)
    return broken


def missing_paths(page):
    """Text in backquotes counts as a path if it starts in a top folder, or names a Python file in a package's README.

    A package's README may give a path from any folder within the package, or the end of a path in another package.
    """
    in_package = page.name == "README.md" and page.parent != ROOT
    missing = []
    for token in inline_tokens(page):
        text = token.content
        if token.type != "code_inline" or not PATH.fullmatch(text) or re.search("[A-Z]{3}", text.replace("README", "")):
            continue  # A word in capitals is a placeholder, as in `contracts/requests/SERVICE.py`.
        if in_package and text.endswith((".py", "/")):
            exists = any(f"/{text.rstrip('/')}/" in f"/{name}/" for name in FILES)
        elif "/" in text and text.partition("/")[0] in TOP_FOLDERS:
            exists = (ROOT / text).exists() or (page.parent / text).exists()
        else:
            continue
        if not exists and not text.startswith(MADE_BY_A_DEPLOYMENT):
            missing.append(text)
    return missing


def variables_in_code():
    """The compatibility tests keep this snapshot equal to what the code reads and sets."""
    return set(SETTING.findall((ROOT / "tests/compatibility/interfaces/settings.txt").read_text()))


@pytest.mark.parametrize("page", PAGES)
def test_links_and_paths_exist(page):
    assert (broken_links(ROOT / page), missing_paths(ROOT / page)) == ([], [])


def test_the_checks_find_mistakes(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A job's `id`\n\n[good](#a-jobs-id) [bad](#nowhere) ![bad](gone.png) `libs/common` `libs/gone.py`\n"
    )
    assert broken_links(page) == ["#nowhere", "gone.png"]
    assert missing_paths(page) == ["libs/gone.py"]


def test_the_manual_describes_every_setting():
    manual = " ".join((ROOT / page).read_text() for page in PAGES if page.startswith("docs/"))
    assert variables_in_code() - set(SETTING.findall(manual)) == set()


def test_the_readme_lists_every_page_of_the_manual():
    linked = {token.attrs.get("href") for token in inline_tokens(ROOT / "README.md")}
    assert [page for page in PAGES if page.startswith("docs/") and page not in linked] == []
