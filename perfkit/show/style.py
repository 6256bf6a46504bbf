"""The look that all figures share."""

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

# Okabe and Ito's palette, which stays distinct under colour blindness.
PALETTE = "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#D55E00"


def new_axes(width: float, height: float) -> Axes:
    return plt.subplots(figsize=(width, height), layout="constrained")[1]


def finish(ax: Axes, heading: str, xlabel: str, ylabel: str) -> Axes:
    ax.set(xlabel=plain(xlabel), ylabel=plain(ylabel))
    ax.set_title(plain(heading), loc="left", fontsize=9)
    ax.set_axisbelow(True)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def plain(label: str) -> str:
    """Keep a user's dollar signs from being read as mathematics."""
    return label.replace("$", r"\$")
