"""The docs' examples run, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

from tests import builders

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
LOCAL_LINK = re.compile(r"\]\((?!\w+:)([^)#\s]+)")
SECTION_LINK = re.compile(r"\]\((?!\w+:)([^)#\s]*)#([^)\s]+)\)")
HEADING = re.compile(r"^#+ (.*)", re.MULTILINE)


def text_of(page):
    return page.read_text(encoding="utf-8")


def pages(chosen):
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.name)


@pages([page for page in PAGES if EXAMPLE.search(text_of(page))])
def test_examples_run(page, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    llama = builders.tiny_llama("nf4", device)
    names = {
        "model": builders.with_lora(llama, target_modules="all-linear", task_type="CAUSAL_LM"),
        "batch": builders.token_batch(device),
    }
    text = text_of(page)
    for example in EXAMPLE.finditer(text):
        lines_above = "\n" * text.count("\n", 0, example.start(1))  # for a traceback's line numbers
        exec(compile(lines_above + example[1], str(page), "exec"), names)


@pages(PAGES)
def test_links_lead_to_files(page):
    targets = LOCAL_LINK.findall(CODE.sub("", text_of(page)))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def anchors(page):
    headings = HEADING.findall(text_of(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pages(PAGES)
def test_links_lead_to_sections(page):
    links = SECTION_LINK.findall(CODE.sub("", text_of(page)))
    assert [(to, at) for to, at in links if at not in anchors(page.parent / (to or page))] == []
