"""Turn parts into a page of HTML or Markdown, in which no label can act as markup or as a formula."""

import base64
import csv
import html
import io
import mimetypes
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
import matplotlib.pyplot as plt
import pandas as pd

from perfkit.display import short, text
from perfkit.errors import is_real
from perfkit.show.page_font import with_chinese_font
from perfkit.show.report.files import attachment_name, folder_of
from perfkit.show.report.parts import Block, Code, Figure, Part, Table
from perfkit.show.report.privacy import Mask
from perfkit.software import version_of

SECTIONS = {
    "finding": "Finding",
    "figures": "Figures",
    "tables": "Results",
    "accuracy": "Accuracy",
    "untimed": "Failed and skipped rows",
    "environment": "Environment",
    "code": "Reproduce",
}
# A longer script also comes as a file.
SHORT_SCRIPT_LINES = 80

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]")
# What Markdown reads anywhere, what it reads at the start of a line, and what it would make a link of.
_MARKUP = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|^[-+]|:(?=//)|(?<=www)\.")
_MENTION = re.compile(r"@(?=\w)|:(?=[\w+-]+:)")
_NUMBERED = re.compile(r"^(\d+)([.)])(?=\s)")


def page_of(title: str, parts: Sequence[Part], path: Path, mask: Mask) -> tuple[str, dict[str, bytes]]:
    """Return the page, and the files that it links to."""
    is_html = path.suffix.lower() == ".html"
    attachments = {}

    def link(name: str, content: bytes) -> str:
        if is_html:
            return f"data:{mimetypes.guess_type(name)[0]};base64,{base64.b64encode(content).decode()}"
        attachments[name := attachment_name(name, content)] = content
        return quote(f"{folder_of(path).name}/{name}")

    def template_block(block: Block, number: int) -> dict[str, Any]:
        if isinstance(block, Figure):
            try:
                picture, missing = _png(block)
                caption = block.caption
                if missing:
                    caption += f" The figure's fonts lack {', '.join(missing)}, so it has boxes there."
                return {"kind": "figure", "text": caption, "link": link("figure.png", picture)}
            except Exception as error:
                block = mask.text(f"A figure could not be drawn ({type(error).__name__}: {error}).")
        if isinstance(block, Table):
            name = f"{block.name}-{number}.csv"
            return {"kind": "table", "name": name, "link": link(name, _csv(block, mask)), **_cells(block)}
        if isinstance(block, Code):
            is_long = block.source.count("\n") > SHORT_SCRIPT_LINES
            script = is_long and link("reproduce.py", block.source.encode())
            return {"kind": "code", "text": block.source, "fence": block.fence, "link": script}
        return {"kind": "prose", "text": block}

    sections = {
        heading: [
            (
                f"{number}. {part.title}" if len(parts) > 1 else part.title,
                [template_block(block, number) for block in blocks],
            )
            for number, part in enumerate(parts, 1)
            if (blocks := getattr(part, name))
        ]
        for name, heading in SECTIONS.items()
    }
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=is_html,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["as_text"] = _markdown_text
    page = templates.get_template(f"page{path.suffix.lower()}.j2").render(
        title=title, sections=sections, has_several=len(parts) > 1, version=version_of("perfkit")
    )
    return (with_chinese_font(page) if is_html else page) + "\n", attachments


def _markdown_text(words: str) -> str:
    escaped = html.escape(_NUMBERED.sub(r"\1\\\2", _MARKUP.sub(r"\\\g<0>", words.strip())), quote=False)
    # GitHub finds mentions and emoji after it has read the escapes. Only an element in between stops it.
    return _MENTION.sub(r"\g<0><!---->", escaped)


def _png(figure: Figure) -> tuple[bytes, list[str]]:
    """Return the picture, and the characters that no font could draw."""
    before = set(plt.get_fignums())
    picture = io.BytesIO()
    try:
        with (
            plt.ioff(),
            plt.rc_context({"text.usetex": False}),
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always")
            drawn: Any = figure.draw().figure
            drawn.savefig(picture, format="png", dpi=130, bbox_inches="tight")
    finally:
        for number in set(plt.get_fignums()) - before:
            plt.close(number)
    codes = re.findall(r"Glyph (\d+) .*missing", "\n".join(str(warning.message) for warning in caught))
    return picture.getvalue(), [f"{chr(code)} (U+{code:04X})" for code in sorted(set(map(int, codes)))]


def _csv(table: Table, mask: Mask) -> bytes:
    def as_text(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value

    rows = (
        table.rows.drop(columns=["samples_us", "draws_us", "case_json"], errors="ignore")
        .astype(object)
        .map(as_text)
    )
    rows = rows.rename(columns=lambda name: as_text(mask.text(str(name))))
    # Excel needs the byte order mark to read UTF-8.
    return rows.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC).encode("utf-8-sig")


def _cells(table: Table) -> dict[str, Any]:
    def cell(value: Any) -> str:
        return "" if pd.isna(value) is True else short(text(value))

    shown = table.rows if table.shown is None else table.shown
    rows = shown.head(table.most_rows)
    rows = rows[[name for name in rows if any(map(cell, rows[name]))]]
    return {
        "columns": [
            (re.sub(r" us$", " (µs)", name.replace("_", " ")), all(map(is_real, column.dropna())))
            for name, column in rows.items()
        ],
        "rows": [list(map(cell, row)) for row in rows.itertuples(index=False)],
        "note": f"The first {len(rows)} of {len(shown):,} rows. " if len(shown) > len(rows) else "",
    }
