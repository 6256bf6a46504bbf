"""An executed notebook as a page of HTML that opens with its answer, and the index of those pages."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
from bs4 import BeautifulSoup
from nbconvert.filters import strip_ansi
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath
from nbformat import NotebookNode

from perfkit.files import replace_file
from perfkit.show.page_font import with_chinese_font

# The outputs of the cells with these tags open the page, in this order.
ANSWER_TAGS = ("answer", "answer-figure")

# A table may break a longer word, such as a list of shapes, to fit the page. It never breaks a number.
_LONGEST_WORD = 20
_LINK_TO_NOTEBOOK = re.compile(r"^([^/:#]+)\.ipynb(?=#|$)")
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
)


@dataclass(frozen=True)
class Page:
    """What the index says about a notebook. `question` and `answer` are HTML."""

    name: str
    title: str
    question: str = ""
    answer: str = ""
    failure: str = ""
    is_written: bool = False


def write_page(notebook: NotebookNode, source: Path, output: Path, failure: str) -> Page:
    """Write the page of the notebook that was executed from `source` into the folder `output`."""

    def markdown(text: str, attachments: dict[str, dict[str, str]] | None = None) -> str:
        renderer = IPythonRenderer(
            escape=False,
            embed_images=True,
            exclude_anchor_links=True,
            path=str(source.parent),
            attachments=attachments,
        )
        return MarkdownWithMath(renderer).render(text)

    def parsed(markup: str) -> BeautifulSoup:
        soup = BeautifulSoup(markup, "html.parser")
        for link in soup.select("a[href]"):
            link["href"] = _LINK_TO_NOTEBOOK.sub(r"\1.html", str(link["href"]))
        for entry in soup.select("td, th"):
            if max(map(len, entry.get_text().split()), default=0) > _LONGEST_WORD:
                entry["data-long"] = ""
        return soup

    def tagged(*tags: str) -> list[NotebookNode]:
        return [cell for cell in notebook.cells if set(tags) & set(cell.metadata.get("tags", ()))]

    cells = _TEMPLATES.get_template("cells.html.j2").make_module(
        {"markdown": markdown, "strip_ansi": strip_ansi}
    )
    answer, figure = (str(parsed(cells.shown(tagged(tag)))) for tag in ANSWER_TAGS)  # type: ignore[attr-defined]
    # The page has its own notice of a failure, in place of papermill's.
    kept = [cell for cell in notebook.cells if cell not in tagged("papermill-error-cell-tag")]
    evidence = parsed(cells.evidence(kept, tagged(*ANSWER_TAGS)))  # type: ignore[attr-defined]
    question = _take_opening(evidence)
    page = Page(source.stem, _title(notebook) or source.stem, question, answer, failure, is_written=True)
    contents = _link_headings(evidence)
    _write(output / f"{page.name}.html", "page", page=page, figure=figure, contents=contents, body=evidence)
    return page


def write_index(output: Path, pages: Sequence[Page], parameters: Mapping[str, str]) -> None:
    _write(output / "index.html", "index", pages=pages, parameters=parameters)


def _title(notebook: NotebookNode) -> str:
    prose = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    heading = re.search(r"^# (.+)", re.sub(r"(?s)```.*?```", "", prose), re.MULTILINE)
    return heading[1].replace("`", "") if heading else ""


def _take_opening(body: BeautifulSoup) -> str:
    """Remove the title. If the paragraph after it asks a question, remove and return that."""
    heading = body.select_one(".prose > h1")
    if heading is None:
        return ""
    paragraph = heading.find_next_sibling()
    question = ""
    if paragraph and paragraph.name == "p" and re.search("[?？]", paragraph.get_text()):
        question = str(paragraph.extract())
    heading.extract()
    return question


def _link_headings(body: BeautifulSoup) -> dict[str, str]:
    """Give each heading the id that JupyterLab gives it. Returns the sections' ids and titles."""
    contents = {}
    for heading in body.select(".prose > :is(h1, h2, h3, h4)"):
        anchor = heading.get_text().replace(" ", "-")
        while anchor in contents:
            anchor += "-"
        heading["id"] = anchor
        if heading.name in ("h1", "h2"):
            contents[anchor] = heading.get_text()
    return contents


def _write(path: Path, template: str, **values: object) -> None:
    page = with_chinese_font(_TEMPLATES.get_template(f"{template}.html.j2").render(values))
    # A browser may have the index open while it is written again.
    replace_file(path, page.encode())
