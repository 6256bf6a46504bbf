"""Where a profile's time goes, and the three things most worth doing about it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from perfkit import chips
from perfkit.chips import Chip
from perfkit.display import text
from perfkit.profiles.diagnosis_table import CONVERSIONS_LIMIT, place_of
from perfkit.profiles.profile import Profile
from perfkit.profiles.steps import PARTS
from perfkit.profiles.summary import launches
from perfkit.show.findings.profiles import largest_change, profile_answer
from perfkit.show.findings.prose import Finding, together

if TYPE_CHECKING:
    from perfkit.profiles.cases import GivenLengths

# What could save less than this share of the time is not worth a sentence.
LEAST_SHARE = 0.01
MOST_NAMED_KERNELS = 4
_ORDER = ("First", "Second", "Third")


class _Action(NamedTuple):
    """Something to do, the most that it could save, and the operator that it is about.

    An operator with no roof has no `words`, and is ranked by its whole time.
    """

    gain_us: float
    words: str
    op: str = ""


def worth_doing(
    profile: Profile,
    soc: str | Chip | None = None,
    kv_len: "GivenLengths" = None,
    q_len: "GivenLengths" = None,
    baseline: Profile | None = None,
) -> Finding:
    """Say in at most five sentences where the time goes, and which three things could save the most.

    It describes one capture and device: the one that other ranks wait for, or else the one with the most
    compute time. Without start times there is no breakdown, and it says what limits the costliest kernels.

    Args:
        profile: A profile, or a finished capture.
        soc: The chip. Unset, it is inferred from the counters.
        kv_len: The real key length, as in `Profile.cases`.
        q_len: The real query length of each request.
        baseline: An earlier profile. The last sentence then gives the largest change since.
    """
    soc = None if soc is None else chips.chip(soc, "findings.worth_doing")
    all_steps = profile.steps()
    if not (all_steps["total_us"] - all_steps["paused_us"]).sum() > 0:
        return profile_answer(profile, baseline)
    places = all_steps.groupby(["capture", "device"])[["others_wait_us", "compute_us"]].sum()
    capture, device = places.sort_values(list(places), ascending=False, kind="stable").index[0]
    steps = all_steps[(all_steps["capture"] == capture) & (all_steps["device"] == device)]
    # A pause is no cost of the program's steps.
    steps = steps.assign(**{name: steps[name] - steps["paused_us"] for name in ("total_us", "idle_us")})
    changes = None if baseline is None else profile.compare(baseline)
    if len(places) > 1:
        profile = profile.select(capture=capture, device=device)
    headroom = profile.headroom(soc, kv_len=kv_len, q_len=q_len)
    place = place_of({"capture": capture, "device": device})
    total_us, compute_us = steps["total_us"].sum(), steps["compute_us"].sum()
    actions = [*_waiting(steps, place), *_outside_kernels(profile, steps)]
    # Kernels on several streams can add up to more than the time in which any of them runs.
    actions += [
        action._replace(gain_us=min(action.gain_us, compute_us)) for action in _in_kernels(profile, headroom)
    ]
    chosen: list[_Action] = []
    for action in sorted(actions, key=lambda action: -action.gain_us):
        # Two gains of one operator are the same time, counted twice.
        is_new = not action.op or action.op not in [earlier.op for earlier in chosen]
        if is_new and action.gain_us >= LEAST_SHARE * total_us:
            chosen.append(action)
    chosen = chosen[: len(_ORDER)]
    diagnosis = None if all(action.words for action in chosen) else profile.diagnose()
    lines = [
        _sentence(order, action, total_us, diagnosis) for order, action in zip(_ORDER, chosen, strict=False)
    ]
    lines = lines or [f"Nothing that this profile shows would save {LEAST_SHARE:.0%} of that time."]
    if changes is None:
        lines += _roofs(headroom, total_us, compute_us, soc)
    else:
        lines.append(largest_change(changes, len(places) > 1))
    return together(_breakdown(steps, place, len(places)), *lines)


def _sentence(order: str, action: _Action, total_us: float, diagnosis: pd.DataFrame | None) -> str:
    # The other ranks' steps, and so their waiting, can be longer than this rank's.
    time_us = min(action.gain_us, total_us)
    amount = f"{_time(time_us)} ({time_us / total_us:.0%} of the total)"
    if action.words or diagnosis is None:
        return f"{order}, {action.words}, to save at most {amount}."
    limits = diagnosis[diagnosis["op"].isin([action.op]) & diagnosis["share"].notna()]
    limits = limits[~limits["limit"].isin(["unknown", CONVERSIONS_LIMIT])]
    limit = f', where the diagnosis is "{limits["limit"].iloc[0]}"' if len(limits) else ""
    return f"{order}, look at {action.op}, which takes {amount}{limit}; its gain is unknown."


def _time(time_us: float) -> str:
    return f"{text(time_us / 1e3)} ms" if time_us >= 1e3 else f"{text(time_us)} µs"


def _breakdown(steps: pd.DataFrame, place: str, place_count: int) -> str:
    total_us = steps["total_us"].sum()
    compute, communication, idle = (
        f"{_time(steps[part].sum())} ({steps[part].sum() / total_us:.0%})" for part in PARTS
    )
    subject = f"the {len(steps):,} steps take"
    if len(steps) == 1:
        subject = "the capture takes" if steps["step"].isna().all() else f"step {steps['step'].iloc[0]} takes"
    if place_count > 1:
        role = "which other ranks wait for" if steps["waited_for"].any() else "which computes the most"
        subject = f"in {place}, {role} (of {place_count} devices), {subject}"
    if (steps["origin"] == "synthetic").any():
        subject = f"in this synthetic example with made-up numbers, {subject}"
    elif not steps["device"].iloc[0].startswith("npu"):
        subject = f"on {steps['device'].iloc[0]}, which is not an NPU, {subject}"
    exposed = (
        f", {communication} of communication that no compute overlaps,"
        if steps["communication_us"].any()
        else ""
    )
    parts = f"{compute} of compute{exposed} and {idle} idle"
    pauses = ", not counting pauses of over a second" if steps["paused_us"].any() else ""
    return f"{subject[0].upper()}{subject[1:]} {_time(total_us)}{pauses}: {parts}."


def _waiting(steps: pd.DataFrame, place: str) -> Iterator[_Action]:
    if steps["waited_for"].any():
        yield _Action(steps["others_wait_us"].sum(), f"find why {place} reaches its collectives last")


def _outside_kernels(profile: Profile, steps: pd.DataFrame) -> Iterator[_Action]:
    totals_us = launches(profile.collectives).groupby("op")["duration_us"].sum()
    if len(totals_us):
        words = f"shorten communication or overlap it with compute, starting with {totals_us.idxmax()}"
        yield _Action(steps["communication_us"].sum(), words)
    words = "keep the device busy (look for host work and synchronisations, or use graph mode)"
    if not steps["device"].iloc[0].startswith(("npu", "cuda")):
        words = "shorten the time between kernels"
    yield _Action(steps["idle_us"].sum(), words)


def _in_kernels(profile: Profile, headroom: pd.DataFrame) -> Iterator[_Action]:
    row: dict[Any, Any]
    for row in headroom.dropna(subset="gain_us").head(len(_ORDER)).to_dict("records"):
        words = f"speed up {row['op']}, which reaches {row['roof_share']:.0%} of the {row['bound']} roof"
        if row["assumed"]:
            words += f" if {row['assumed']}"
        yield _Action(row["gain_us"], words, row["op"])
    for op, slow in profile.slow_launches().groupby("op"):
        count = "one launch" if len(slow) == 1 else f"{len(slow):,} launches"
        words = f"find why {count} of {op} took up to {text(slow['ratio'].max())}× the usual time"
        yield _Action(slow["excess_us"].sum(), words, str(op))
    for row in profile.short_runs().head(len(_ORDER)).to_dict("records"):
        ops = row["ops"].split(" → ")
        named = " → ".join(ops[:MOST_NAMED_KERNELS]) + (" → …" if len(ops) > MOST_NAMED_KERNELS else "")
        yield _Action(
            row["gain_us"], f"fuse {named}, {len(ops)} short kernels that run {row['repeats']:,} times"
        )
    kernels = profile.kernels
    fallbacks = launches(kernels[kernels["core"].isin(["AI_CPU"]) & kernels["role"].isin(["compute"])])
    for op, total_us in fallbacks.groupby("op")["duration_us"].sum().items():
        yield _Action(min(total_us, headroom["total_us"].sum()), f"move {op} off the AI CPU", str(op))
    for row in (
        headroom[headroom["gain_us"].isna()].dropna(subset="total_us").head(len(_ORDER)).to_dict("records")
    ):
        yield _Action(row["total_us"], "", row["op"])


def _roofs(
    headroom: pd.DataFrame, total_us: float, compute_us: float, soc: str | Chip | None
) -> Iterator[str]:
    """Yield the sentence that says what the kernels' gains rest on, and how much they leave out."""
    if not headroom["total_us"].sum() > 0:
        return
    known_share = headroom["known_us"].sum() / headroom["total_us"].sum()
    if not known_share:
        needs_chip = headroom[headroom["why_unknown"].str.contains("give soc")]
        row = (needs_chip if len(needs_chip) else headroom).iloc[0]
        why = next(why for why in row["why_unknown"].split("; ") if "give soc" in why or needs_chip.empty)
        yield f"No kernel has a known roof: for {row['op']}, {why}."
        return
    row = headroom.iloc[0]
    chip = row["chip"] if soc is not None else row["chip_evidence"]
    gain_us = min(headroom["gain_us"].sum(), compute_us)
    yield (
        f"The kernels whose work is known ({known_share:.0%} of compute time) would together save at most "
        f"{_time(gain_us)} ({gain_us / total_us:.0%} of the total) at the roofs of {chip}."
    )
