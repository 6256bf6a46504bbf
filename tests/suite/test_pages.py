"""The pages of executed notebooks, and their index."""

import base64
import io
import os
import shutil

import pandas as pd
import pytest
from bs4 import BeautifulSoup
from matplotlib.figure import Figure
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output
from playwright.sync_api import sync_playwright

from perfkit.show.report.parts import Code, Part, Table
from perfkit.show.report.privacy import Mask
from perfkit.show.report.render import page_of
from perfkit.suite import executing
from perfkit.suite.pages import write_index, write_page


def cell(source, data, *tags):
    return new_code_cell(source, outputs=[new_output("display_data", data)], metadata={"tags": list(tags)})


@pytest.fixture
def notebook():
    Figure(figsize=(9, 3)).savefig(picture := io.BytesIO())
    row = "".join(f"<td>column_{number}</td>" for number in range(30))
    cells = [
        new_markdown_cell("# Polar: `simd` or 标量?\n\nWhere does it win?\n\nSee [the end](#Last-part)."),
        new_markdown_cell("## Size\n\n![remote](https://cdn.invalid/a.png) [next](b.ipynb#Size)"),
        cell("draw()", {"image/png": base64.b64encode(picture.getvalue()).decode()}, "answer-figure"),
        new_markdown_cell("The lines cross.", metadata={"tags": ["answer-figure"]}),
        cell("wide_table  # <b>", {"text/html": f"<table><tr>{row}</tr></table>"}),
        cell("script", {"text/html": '<script src="https://cdn.invalid/a.js"></script>'}),
        new_markdown_cell("## Last part"),
        cell("answer()", {"text/html": "<p>It wins from 64K.</p>", "text/plain": "unused"}, "answer"),
    ]
    return new_notebook(cells=cells)


def read(path):
    return BeautifulSoup(path.read_text(), "html.parser")


def test_a_page_opens_with_its_answer_and_shows_it_once(notebook, tmp_path):
    write_index(tmp_path, [write_page(notebook, tmp_path / "a.ipynb", tmp_path, "")], {})
    page = read(tmp_path / "a.html")
    assert page.title.text == page.h1.text == "Polar: simd or 标量?"
    order = ["Where does", "from 64K", "data:image/png", "lines cross", "Contents", "the end", "column_0"]
    body = str(page.body)
    assert [body.count(words) for words in order] == [1] * len(order)
    assert sorted(order, key=body.index) == order
    assert [code.text for code in page.select("details:not([open]) code")][1] == "wide_table  # <b>"
    links = {link["href"] for link in page.select("a")}
    assert {"index.html", "b.html#Size", "#Size", "#Last-part"} <= links
    assert all(page.find(id=link[1:]) for link in links if link.startswith("#"))
    index = read(tmp_path / "index.html").body.text
    assert all(words in index for words in ("simd or 标量?", "Where does it win?", "It wins from 64K."))


def test_a_notebook_without_tags_or_a_title_gets_a_page(tmp_path):
    notebook = new_notebook(cells=[cell("a", {"text/plain": "<A>"})])
    page = write_page(notebook, tmp_path / "mine.ipynb", tmp_path, "")
    assert (page.title, page.answer.strip()) == ("mine", "")
    assert read(tmp_path / "mine.html").select_one(".output").text.strip() == "<A>"


def test_each_page_is_written_before_the_next_notebook_starts(notebook, tmp_path, monkeypatch):
    for name in ("JUPYTER_PREFER_ENV_PATH", "TQDM_DISABLE"):
        monkeypatch.setenv(name, "1")
    for name in "abc":
        (tmp_path / f"{name}.ipynb").write_text("not a notebook")
    execute = executing._execute
    monkeypatch.setattr(
        executing,
        "_execute",
        lambda path, given: execute(path, given) if path.stem == "b" else (notebook, ""),
    )
    pages = executing.execute_suite(tmp_path, tmp_path / "out", {})
    next(pages)
    index = read(tmp_path / "out/index.html")
    assert [link["href"] for link in index.select("a")] == ["a.html"]
    assert index.text.count("has not finished") == 2
    assert [bool(page.failure) for page in pages] == [True, False]
    assert [link["href"] for link in read(tmp_path / "out/index.html").select("a")] == ["a.html", "c.html"]


def test_pages_and_reports_fit_a_phone_show_chinese_and_load_nothing(notebook, tmp_path):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    write_index(tmp_path, [write_page(notebook, tmp_path / "a.ipynb", tmp_path, "x" * 200)], {})
    wide = Table("wide", pd.DataFrame({f"column {number}": [1] for number in range(20)}))
    part = Part("标量", ["x" * 200], tables=[wide], code=[Code("x" * 200)])
    (tmp_path / "report.html").write_text(page_of("评审", [part], tmp_path / "report.html", Mask())[0])
    requested = []

    def refuse(route):
        requested.append(route.request.url)
        route.abort()

    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--no-first-run"]
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        page = browser.new_page(viewport={"width": 390, "height": 800}, offline=True)
        page.route(lambda url: not url.startswith("file:"), refuse)
        for name in ("a", "index", "report"):
            page.goto((tmp_path / f"{name}.html").as_uri())
            assert page.evaluate("document.documentElement.scrollWidth") == 390
            fonts = "document.fonts.load(getComputedStyle(document.body).font, '标').then(all => all.length)"
            assert page.evaluate(fonts) == 1
        browser.close()
    assert requested == []
