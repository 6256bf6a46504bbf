"""A picture of the work of each core, for a plan's table in a notebook."""

import base64

import pandas as pd

_WIDTH, _HEIGHT, _MARGIN = 440, 150, 22
_BUSY, _IDLE = "#0072B2", "#D55E00"


def work_picture(work: pd.Series) -> str:
    """Return an `<img>` tag, because notebooks remove inline SVG from outputs that they do not trust."""
    step = (_WIDTH - 8) / len(work)
    floor = _HEIGHT - _MARGIN
    most = int(work.max())
    caption = f"{str(work.name).replace('_', ' ')} per core: at most {most:,}"
    shapes = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>']
    for core, amount in enumerate(work):
        height = max(2, (floor - _MARGIN) * (amount / most)) if amount else 2
        shapes.append(
            f'<rect x="{4 + core * step:.1f}" y="{floor - height:.1f}" width="{0.8 * step:.2f}" '
            f'height="{height:.1f}" fill="{_BUSY if amount else _IDLE}"/>'
        )
    shapes += [
        f'<text x="4" y="14">{caption}</text><text x="4" y="{_HEIGHT - 6}">core 0</text>',
        f'<text x="{_WIDTH - 4}" y="{_HEIGHT - 6}" text-anchor="end">core {len(work) - 1}</text>',
    ]
    if idle := int((work == 0).sum()):
        position = f'x="{_WIDTH / 2}" y="{_HEIGHT - 6}" text-anchor="middle"'
        shapes.append(f'<text {position} fill="{_IDLE}">{idle} without work</text>')
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" '
        f'font-family="sans-serif" font-size="12">{"".join(shapes)}</svg>'
    )
    return f'<img alt="{caption}" src="data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}">'
