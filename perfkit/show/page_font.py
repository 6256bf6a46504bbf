"""The Chinese characters of a page as a font in that page, for a browser on a machine that has none."""

import base64
import io
import unicodedata

import pylopdf_fonts_zh_cn
from fontTools import subset

# The pages' styles name this family last, so that the reader's own fonts come first.
_FAMILY = "perfkit Chinese"


def with_chinese_font(page: str) -> str:
    """Add the font to a page's first style sheet, if the page needs it."""
    wide = "".join(char for char in set(page) if unicodedata.east_asian_width(char) in "WF")
    if not wide:
        return page
    options = subset.Options(flavor="woff", layout_features=[], hinting=False)
    with subset.load_font(str(pylopdf_fonts_zh_cn.sans_path()), options) as font:
        subsetter = subset.Subsetter(options)
        subsetter.populate(text=wide)
        subsetter.subset(font)
        subset.save_font(font, file := io.BytesIO(), options)
    address = f"data:font/woff;base64,{base64.b64encode(file.getvalue()).decode()}"
    return page.replace(
        "</style>", f'@font-face {{ font-family: "{_FAMILY}"; src: url({address}) }}\n</style>', 1
    )
