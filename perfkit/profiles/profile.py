"""A profile: the tables of one or more captures, and the methods that explain them."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import pandas as pd

from perfkit.display import as_html
from perfkit.errors import ContractError
from perfkit.profiles.columns import kernel_table
from perfkit.profiles.diagnosis import diagnose
from perfkit.profiles.summary import compare_summaries, summarise

if TYPE_CHECKING:
    from perfkit.core.case import Case
    from perfkit.profiles.cases import GivenLengths

_SHOWN_ROWS = 10
_SHOWN_COLUMNS = ["device", "op", "input_shapes", "core", "calls", "total_us", "median_us", "share"]


def _no_kernels() -> pd.DataFrame:
    return kernel_table(pd.DataFrame())


@dataclass(frozen=True, eq=False, repr=False)
class Profile:
    """The tables that `pk.read_profile`, `pk.profile` and `pk.profile_kernel` give.

    Args:
        kernels: One row for each launch.
        database_collectives: One row for each collective of a database, which does not list them as kernels.
        cores: One row for each core of an `msprof op` launch.
        instructions: One row for each instruction address of a simulation.
        source_lines: One row for each source line of a simulation.
    """

    kernels: pd.DataFrame = field(default_factory=_no_kernels)
    database_collectives: pd.DataFrame = field(default_factory=_no_kernels)
    cores: pd.DataFrame = field(default_factory=pd.DataFrame)
    instructions: pd.DataFrame = field(default_factory=pd.DataFrame)
    source_lines: pd.DataFrame = field(default_factory=pd.DataFrame)

    @property
    def tasks(self) -> pd.DataFrame:
        """The kernels, and the collectives that a database lists separately."""
        if self.database_collectives.empty:
            return self.kernels
        return pd.concat([self.kernels, self.database_collectives], ignore_index=True).copy()

    @property
    def collectives(self) -> pd.DataFrame:
        """The communication tasks."""
        return self.tasks.loc[lambda tasks: (tasks["role"] == "communication") & ~tasks["is_repeat"]]

    def summary(self) -> pd.DataFrame:
        """Return calls, times and counters by capture, operator and shape, with the most time first."""
        return summarise(self.kernels)

    def diagnose(self) -> pd.DataFrame:
        """Return what limits each kernel and what else wastes time, with the evidence and advice."""
        return diagnose(self.tasks, self.cores, self.instructions, self.source_lines)

    def compare(self, baseline: "Profile", min_effect: float = 0.05) -> pd.DataFrame:
        """Mark each operator and shape as `changed`, `same`, `new` or `gone`, with the largest change first.

        Args:
            baseline: The earlier profile, from the same kind of device.
            min_effect: The smallest change that counts, as a share of the median or the total time.
        """
        if not isinstance(baseline, Profile):
            reason = "expected a Profile, such as pk.read_profile returns or a capture's .profile"
            raise ContractError("Profile.compare", "baseline", type(baseline), reason)
        return compare_summaries(self.tasks, baseline.tasks, min_effect)

    def cases(self, kv_len: "GivenLengths" = None, q_len: "GivenLengths" = None) -> "list[Case]":
        """Return the launches of built-in operators as cases. A length not given is assumed, and marked.

        Args:
            kv_len: The real key length, which a profile does not record.
            q_len: The real query length of each request.
        """
        from perfkit.profiles.cases import cases_of  # Only this method needs torch.

        return cases_of(self.kernels, kv_len, q_len)

    def __repr__(self) -> str:
        tables = {name: table for name, table in vars(self).items() if len(table)}
        origins = sorted({origin for table in tables.values() for origin in table["origin"].unique()})
        captures = {capture for table in tables.values() for capture in table["capture"].unique()}
        sizes = [f"{name}={len(table):,}" for name, table in tables.items()]
        return f"Profile({', '.join([f'captures={len(captures)}', *sizes, f'origin={origins}'])})"

    def _repr_html_(self) -> str:
        summary = self.summary()
        columns = ["capture", *_SHOWN_COLUMNS] if summary["capture"].nunique() > 1 else _SHOWN_COLUMNS
        shown = summary.head(_SHOWN_ROWS)[columns]
        shown = shown.assign(share=shown["share"].map("{:.0%}".format, na_action="ignore"))
        note = f"{len(shown)} of {len(summary):,} rows of .summary(), costliest first. See also .diagnose()."
        return as_html(repr(self), shown, [note if len(summary) else "It has no kernel launches."])
