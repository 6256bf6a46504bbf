"""What limits a profile's kernels."""

import pandas as pd

from perfkit.display import text
from perfkit.profiles.profile import Profile
from perfkit.show.findings.prose import Finding, together


def diagnosis(profile: Profile, top: int = 5) -> Finding:
    """Say what limits the costliest kernels, with the evidence and what to try.

    Args:
        profile: A profile, or a finished capture.
        top: How many rows of `profile.diagnose()` to use.
    """
    lines = []
    for row in profile.diagnose().head(top).to_dict("records"):
        cost = f" ({text(row['total_us'])} µs)" if pd.notna(row["total_us"]) else ""
        subject = f"{row['op']}: " if pd.notna(row["op"]) else ""
        marked = "" if row["origin"] == "profile" else f"[{row['origin']}] "
        lines.append(f"{marked}{subject}{row['limit']}{cost}. Evidence: {row['evidence']}. {row['advice']}")
    return together(*lines)
