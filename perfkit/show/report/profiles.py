"""The report of a profile."""

import dataclasses
import os
from functools import partial

import pandas as pd

from perfkit.profiles.profile import Profile
from perfkit.profiles.steps import PARTS
from perfkit.show import findings, plot
from perfkit.show.report.parts import Block, Code, Figure, Part, Table
from perfkit.show.report.privacy import Mask

MOST_TIMELINE_KERNELS = 20_000


def profile_part(given: Profile, source: object, mask: Mask) -> Part:
    profile = Profile(**{name: mask.table(table) for name, table in vars(given).items()})
    tables = [table.reindex(columns=["capture", "device", "origin"]) for table in vars(profile).values()]
    captures = pd.concat(tables).drop_duplicates()
    summary, steps = profile.summary(), profile.steps()
    devices = list(captures["device"].dropna().unique())
    finding = list(findings.worth_doing(profile).splitlines())
    other_devices = [device for device in devices if not device.startswith("npu")]
    if other_devices and len(summary):
        finding.append("These times are not from an NPU.")
    figures = []
    if len(steps):
        figures.append(Figure("Where each step's time goes.", partial(plot.step_time, profile)))
    kernels = profile.kernels
    if any(table.filter(like="_ratio").notna().any(axis=None) for table in (kernels, profile.cores)):
        figures.append(
            Figure("How busy each pipe is in the costliest kernels.", partial(plot.pipes, profile))
        )
    if len(profile.cores):
        figures.append(Figure("Each core's time in the slowest launch.", partial(plot.core_balance, profile)))
    if kernels["start_ns"].notna().any():
        first = dataclasses.replace(profile, kernels=kernels.head(MOST_TIMELINE_KERNELS))
        subject = (
            f"The first {MOST_TIMELINE_KERNELS:,} kernels" if len(first.kernels) < len(kernels) else "Kernels"
        )
        figures.append(Figure(f"{subject} over time, in one capture.", partial(plot.timeline, first)))
    shown = ["op", "input_shapes", "calls", "total_us", "median_us", "share", "share_of_us"]
    if summary["capture"].nunique() > 1:
        shown.insert(0, "capture")
    listed: list[Block] = [Table("kernels", summary, summary[shown])] if len(summary) else []
    if len(summary):
        listed.insert(0, "Each share is of share_of_us, the summed time of that device's compute kernels.")
    if len(steps):
        listed.insert(0, Table("steps", steps, steps[["capture", "device", "step", "total_us", *PARTS]], 10))
    headroom = profile.headroom()
    if headroom["gain_us"].notna().any():
        gains = ["op", "total_us", "roof_share", "gain_us", "step_share", "assumed", "why_unknown"]
        listed.append(Table("headroom", headroom, headroom[[*shown[: shown.index("op")], *gains]], 10))
    listed += findings.diagnosis(profile, top=4).splitlines()
    diagnosis = profile.diagnose()
    listed.append(Table("diagnosis", diagnosis, diagnosis[["op", "total_us", "limit", "evidence"]], 10))
    kind = "SYNTHETIC profile, not measured" if "synthetic" in set(captures["origin"]) else "Profile"
    return Part(
        f"{kind} on {', '.join(devices)}" if devices else kind,
        finding,
        figures,
        listed,
        ["A profile holds no results to check."],
        environment=[Table("captures", captures)] if len(captures) else [],
        code=[_profile_code(source, mask, other_devices if len(summary) else [])],
    )


def _profile_code(source: object, mask: Mask, live_devices: list[str]) -> Code:
    read = "profile = pk.read_profile('.')  # Run this in the folder that holds the capture."
    if isinstance(source, str | os.PathLike):
        shown = mask.text(os.fspath(source))
        if os.path.expanduser(shown) == os.path.expanduser(source):  # noqa: PTH111
            read = f"profile = pk.read_profile({shown!r})"
    elif live_devices:
        read = f"with pk.profile({live_devices[0]!r}) as profile:\n    pass  # Your code here."
    prints = [f"print(profile.{method}())" for method in ("steps", "summary", "headroom", "diagnose")]
    return Code("\n".join(["import perfkit as pk", "", read, *prints]))
