"""The manual's links lead somewhere, its reference is current, and its examples run."""

import re
import runpy
import shlex
from collections import Counter
from functools import cache
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

import click
import pytest
from markdown_it import MarkdownIt

from locas.cli import main

ROOT = Path(__file__).parent.parent
FOLDERS = ("benchmarks", "docs", "examples", "src")
PAGES = sorted([*ROOT.glob("*.md"), *(p for f in FOLDERS for p in (ROOT / f).rglob("*.md"))])


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8"))


def anchors(page):
    """The anchors that GitHub gives a page's headings. It numbers those that repeat."""
    parsed, seen = tokens(page), Counter()
    for opening, inline in pairwise(parsed):
        if opening.type == "heading_open":
            text = "".join(child.content for child in inline.children)
            slug = re.sub(r"[^\w -]", "", text).lower().replace(" ", "-")
            yield f"{slug}-{seen[slug]}" if seen[slug] else slug
            seen[slug] += 1


def links(page):
    children = (child for token in tokens(page) for child in token.children or ())
    return {link for each in children if (link := each.attrGet("href") or each.attrGet("src"))}


def leads_somewhere(link, folder, page=None):
    url = urlsplit(link)
    target = folder / unquote(url.path) if url.path else page
    return target.exists() and (not url.fragment or url.fragment in cached_anchors(target))


@cache
def cached_anchors(page):
    return set(anchors(page))


def broken_links(page):
    relative = (link for link in links(page) if not urlsplit(link).scheme)
    return {link for link in relative if not leads_somewhere(link, page.parent, page)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_have_targets(page):
    assert broken_links(page) == set()


def test_a_missing_file_image_or_anchor_is_a_broken_link(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `read` step\n```sh\n# comment\n```\n[a](#the-read-step) [b](page.md#comment) "
        "[c](gone.md) ![d](gone.png) [e](https://example.org/#x)"
    )
    assert broken_links(page) == {"page.md#comment", "gone.md", "gone.png"}


def test_the_readme_links_to_every_page():
    linked = {ROOT / urlsplit(link).path for link in links(ROOT / "README.md")}
    assert {*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")} - linked == {ROOT / "README.md"}


def test_the_pages_that_the_source_names_exist():
    text = "\n".join(path.read_text("utf-8") for path in (ROOT / "src").rglob("*.py"))
    named = set(re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", text))
    assert named
    assert {link for link in named if not leads_somewhere(link, ROOT)} == set()


@pytest.mark.slow
def test_the_reference_is_current():
    generator = runpy.run_path(str(ROOT / "docs/make_reference.py"))
    assert generator["PAGE"].read_text("utf-8") == generator["render"](), "Run `make docs`."


def blocks(page, language):
    return [t.content for t in tokens(page) if t.type == "fence" and t.info == language]


def locas_commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("locas ")]


def test_the_commands_and_flags_in_the_pages_exist():
    examples = [words for page in PAGES for words in locas_commands(page)]
    assert len(examples) > 30
    for words in examples:
        command = main
        while isinstance(command, click.Group) and not words[0].startswith("-"):
            command = command.commands[words.pop(0)]
        command.make_parser(click.Context(command)).parse_args(words)


@pytest.mark.slow
def test_the_tutorial_for_researchers_runs(tiny_folder, cli, capsys):
    page, backbone = ROOT / "docs/tutorial-researchers.md", "HuggingFaceTB/SmolLM2-135M"
    Path("examples").symlink_to(ROOT / "examples")

    names = {}
    exec("\n".join(blocks(page, "python")).replace(backbone, tiny_folder), names)
    perplexities = re.findall(r"^\d+\.\d\d$", capsys.readouterr().out, re.MULTILINE)
    for words in locas_commands(page):
        cli(*(word.replace(backbone, tiny_folder) for word in words))

    assert names["report"].perplexity < names["bare"].perplexity
    assert len(set(perplexities)) == 5  # each recipe changes the result
    assert Path("report/index.html").exists()


def test_each_example_of_an_extension_is_quoted_from_the_tests():
    text = (ROOT / "CONTRIBUTING.md").read_text("utf-8")
    examples = re.findall(r"\]\((tests/[\w./]+)\):\n\n```python\n(.*?)```", text, re.DOTALL)
    assert len(examples) == text.count("```python") >= 5
    for path, code in examples:
        assert code in (ROOT / path).read_text("utf-8"), f"Copy {path} to CONTRIBUTING.md again."
