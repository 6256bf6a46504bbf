"""Figures of a profile: pipe utilisation, balance between cores, and the timeline."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from perfkit import chips
from perfkit.chips import Chip
from perfkit.errors import ContractError, require_among, require_integer
from perfkit.privacy import fully_masked
from perfkit.profiles.chip_inference import chip_of_label
from perfkit.profiles.columns import PIPE_RATIOS, TEXT
from perfkit.profiles.diagnosis import kernel_rows
from perfkit.profiles.limits import working_ratios
from perfkit.profiles.profile import Profile
from perfkit.profiles.steps import PARTS
from perfkit.profiles.summary import launches
from perfkit.show.labels import cut, safe_text
from perfkit.show.style import BESIDE, PALETTE, finish, legend, name_rows, new_axes

_ORIGINS = {"profile": "read from a profile of", "synthetic": "SYNTHETIC example, not measured on"}
_OTHER = "#BBBBBB"
_PART_NAMES = ["compute", "communication, not overlapped", "idle"]


def pipes(profile: Profile, top: int = 10, ax: Axes | None = None) -> Axes:
    """Draw how busy each pipe is in the costliest kernels. Pipes overlap, so a row does not add up to 1.

    Args:
        profile: A profile, or a finished capture.
        top: How many kernels to show.
        ax: The axes to draw on. Unset, a new figure is made.
    """
    _require_profile("plot.pipes", profile)
    rows = kernel_rows(profile.kernels, profile.cores)
    # The scalar pipe of a kind of core that finished early looks saturated, so such cores stay blank.
    busy = pd.DataFrame([working_ratios(row.dropna()) for _, row in rows.iterrows()], rows.index)
    busy = busy.dropna(how="all").head(require_integer("plot.pipes", "top", top, 1)).dropna(axis=1, how="all")
    rows = rows.loc[busy.index]
    names = [name for name in PIPE_RATIOS if name in busy]
    ax = ax or new_axes(9.5, 1.8 + 0.42 * len(rows))
    if rows.empty:
        return _empty_figure(ax, "no pipe counters in this profile")
    ratios = busy[names].to_numpy(float)
    ax.imshow(ratios, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for (line, column), ratio in np.ndenumerate(ratios):
        label = "" if np.isnan(ratio) else f"{ratio:.2f}"
        ax.text(
            column,
            line,
            label,
            ha="center",
            va="center",
            fontsize=9,
            color="white" if ratio > 0.6 else "black",
        )
    ax.set_xticks(range(len(names)), [name.removesuffix("_ratio").replace("_", "\n") for name in names])
    name_rows(ax, _kernel_labels(rows), columns=50)
    return finish(
        ax,
        _heading(rows),
        "share of the core's time that a pipe is busy (aic: cube core, aiv: vector core)",
        "",
    )


def core_balance(profile: Profile, launch: str | None = None, ax: Axes | None = None) -> Axes:
    """Draw each core's time in the slowest launch of an `msprof op` profile.

    Args:
        profile: A profile, or a finished capture.
        launch: Use only the launches with this label.
        ax: The axes to draw on. Unset, a new figure is made.
    """
    _require_profile("plot.core_balance", profile)
    cores = profile.cores
    ax = ax or new_axes(9, 3.4 if len(profile.cores) else 1)
    if cores.empty:
        return _empty_figure(ax, "no per-core rows in this profile: they come from msprof op")
    if launch is not None:
        require_among("plot.core_balance", "launch", launch, list(cores["launch"].unique()))
        cores = cores[cores["launch"] == launch]
    slowest = cores.loc[cores["time_us"].fillna(0).idxmax()]
    cores = cores[(cores["capture"] == slowest["capture"]) & (cores["launch"] == slowest["launch"])]
    width = 0.8 / cores["core"].nunique()
    for number, (core, group) in enumerate(cores.groupby("core")):
        centres = group["block"].to_numpy(float) - 0.4 + width * (number + 0.5)
        ax.bar(centres, group["time_us"], width, color=PALETTE[number % len(PALETTE)], label=safe_text(core))
    ax.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)  # type: ignore[call-arg]
    legend(ax, ax.containers, **BESIDE)
    name = cores["name"].fillna("unnamed kernel").iloc[0]
    return finish(ax, f"{name}\n{_heading(cores)}", "block", "time (µs)")


def timeline(
    profile: Profile,
    capture: str | None = None,
    window_us: tuple[float, float] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw kernels over time, with a row for each stream.

    Args:
        profile: A profile, or a finished capture.
        capture: The capture's name. Unset, the first.
        window_us: The start and end of the time axis, counted from the first kernel.
        ax: The axes to draw on. Unset, a new figure is made.
    """
    _require_profile("plot.timeline", profile)
    tasks = launches(profile.tasks).dropna(subset=["start_ns", "duration_us"])
    if tasks.empty:
        return _empty_figure(ax or new_axes(9, 1), "no kernel in this profile has a start time")
    capture = tasks["capture"].iloc[0] if capture is None else capture
    require_among("plot.timeline", "capture", capture, list(tasks["capture"].unique()))
    # Longer kernels are drawn last, so that they show in a pixel that several share.
    tasks = tasks[tasks["capture"] == capture].sort_values("duration_us")
    streams = (
        ("stream " + tasks["stream"].astype(TEXT))
        .fillna(tasks["core"].str.lower().replace("cpu", pd.NA))
        .fillna("kernels")
    )
    tasks = tasks.assign(start_us=(tasks["start_ns"] - tasks["start_ns"].min()).astype(float) / 1e3)
    by_stream = tasks.groupby(tasks["device"] + " " + streams)
    colours = dict(
        zip(tasks.groupby("op")["duration_us"].sum().nlargest(len(PALETTE)).index, PALETTE, strict=False)
    )
    ax = ax or new_axes(10, 2.4 + 0.4 * by_stream.ngroups)
    for number, (_, group) in enumerate(by_stream):
        shades = group["op"].map(colours).fillna(_OTHER).tolist()
        spans = group[["start_us", "duration_us"]].to_numpy()
        # With an outline, a kernel that is narrower than a pixel still shows.
        ax.broken_barh(
            spans, (number - 0.4, 0.8), facecolors=shades, edgecolors=shades, linewidth=0.3, snap=False
        )
    ax.set_xlim(window_us)
    name_rows(ax, list(by_stream.groups))
    legend_colours = colours | ({"other": _OTHER} if tasks["op"].nunique() > len(colours) else {})
    legend(
        ax,
        [Patch(color=colour, label=safe_text(op)) for op, colour in legend_colours.items()],
        **BESIDE,
    )
    heading = f"{fully_masked(capture)}\n{_heading(tasks)}"
    return finish(ax, heading, "time since the first kernel (µs)", "")


def step_time(profile: Profile, top: int = 16, ax: Axes | None = None) -> Axes:
    """Draw each step's compute, communication and idle time.

    Args:
        profile: A profile, or a finished capture.
        top: How many steps to show. If there are more, the longest are shown.
        ax: The axes to draw on. Unset, a new figure is made.
    """
    _require_profile("plot.step_time", profile)
    steps = profile.steps()
    shown = steps.nlargest(require_integer("plot.step_time", "top", top, 1), "total_us").sort_index()
    if shown.empty:
        return _empty_figure(ax or new_axes(9, 1), "no kernel in this profile has a start time")
    ax = ax or new_axes(10, 1.8 + 0.35 * len(shown))
    left_ms = np.zeros(len(shown))
    for part, name, colour in zip(PARTS, _PART_NAMES, [*PALETTE[:2], _OTHER], strict=True):
        widths_ms = shown[part].to_numpy() / 1e3
        ax.barh(range(len(shown)), widths_ms, 0.7, left_ms, color=colour, label=name)
        left_ms = left_ms + widths_ms
    places = [name for name in ("capture", "device") if steps[name].nunique() > 1]
    labels = []
    for row in shown.to_dict("records"):
        step = "whole capture" if pd.isna(row["step"]) else f"step {row['step']}"
        label = ", ".join([*(fully_masked(row[name]) for name in places), step])
        labels.append(f"{label} (waited for)" if row["waited_for"] else label)
    name_rows(ax, labels)
    legend(ax, ax.containers, **BESIDE)
    note = f"\nthe {len(shown)} longest of {len(steps):,} steps" if len(shown) < len(steps) else ""
    return finish(ax, _heading(shown) + note, "time (ms)", "")


def roofline_points(profile: Profile, soc: str | Chip | None) -> tuple[pd.DataFrame, Chip, list[str]]:
    """Return the rows of the headroom that a roofline can show, their chip, and the lines of a heading."""
    if soc is not None:
        soc = chips.chip(soc, "plot.roofline")
    table = profile.headroom(soc, by="shape")
    labels = list(table["chip"].dropna().unique())
    if soc is None and len(labels) != 1:
        reason = "expected the chip whose roofs to draw, since the counters do not show exactly one"
        raise ContractError("plot.roofline", "soc", soc, reason)
    rows = table[table["gain_us"].notna() & (table["flops"] > 0)]
    if rows.empty:
        notes = ["no kernel has known FLOPs"]
    else:
        share = rows["known_us"].sum() / table["total_us"].sum()
        notes = [_heading(rows), f"kernels with known FLOPs: {share:.0%} of compute time"]
    return rows, soc or chip_of_label(labels[0]), notes


def _require_profile(op: str, profile: object) -> None:
    if not isinstance(getattr(profile, "tasks", None), pd.DataFrame):
        reason = "expected a profile or a capture; plot.predicted_pipes draws a prediction"
        raise ContractError(op, "profile", type(profile), reason)


def _heading(rows: pd.DataFrame) -> str:
    return "; ".join(
        f"{_ORIGINS[origin]} {', '.join(group['device'].unique())}"
        for origin, group in rows.groupby("origin")
    )


def _kernel_labels(rows: pd.DataFrame) -> list[str]:
    rows = rows.reindex(columns=["op", "total_us", "input_shapes"])
    names = cut(map(str, rows["op"]), 40)
    costs = ["" if pd.isna(total_us) else f"  {total_us:,.0f} µs" for total_us in rows["total_us"]]
    shapes = cut(("" if pd.isna(shapes) else str(shapes) for shapes in rows["input_shapes"]), 44)
    return [f"{name}{cost}\n{shape}" for name, cost, shape in zip(names, costs, shapes, strict=True)]


def _empty_figure(ax: Axes, why: str) -> Axes:
    ax.set_axis_off()
    return finish(ax, why, "", "")
