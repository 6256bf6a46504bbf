"""The Chinese characters of a page as a font in that page, for a browser on a machine that has none."""

import base64
import io
import unicodedata

import pylopdf_fonts_zh_cn
from fontTools import subset

# The pages' styles name this family first. After a generic family, Chromium still draws some boxes.
_FAMILY = "perfkit Chinese"


def with_chinese_font(page: str) -> str:
    """Add the font to a page's first style sheet, if the page needs it."""
    wide = "".join(char for char in set(page) if unicodedata.east_asian_width(char) in "WF")
    if not wide:
        return page
    # Without its outline, a character that the font lacks would be blank, and not a box.
    options = subset.Options(flavor="woff", layout_features=[], hinting=False, notdef_outline=True)
    with subset.load_font(str(pylopdf_fonts_zh_cn.sans_path()), options) as font:
        subsetter = subset.Subsetter(options)
        subsetter.populate(text=wide)
        subsetter.subset(font)
        subset.save_font(font, file := io.BytesIO(), options)
    address = f"data:font/woff;base64,{base64.b64encode(file.getvalue()).decode()}"
    # With this range, the font does not change the height of lines of Latin text.
    rule = f'@font-face {{ font-family: "{_FAMILY}"; src: url({address}); unicode-range: U+1100-10FFFF }}'
    return page.replace("</style>", f"{rule}\n</style>", 1)
