"""A profile: the tables of one or more captures, and the methods that explain them."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import pandas as pd

from perfkit.chips import Chip
from perfkit.display import as_html
from perfkit.errors import ContractError
from perfkit.profiles.columns import kernel_table
from perfkit.profiles.diagnosis import diagnose
from perfkit.profiles.headroom import headroom
from perfkit.profiles.patterns import short_runs, slow_launches
from perfkit.profiles.selection import selected, with_steps
from perfkit.profiles.steps import step_times
from perfkit.profiles.summary import compare_summaries, summarise

if TYPE_CHECKING:
    from perfkit.core.case import Case
    from perfkit.profiles.cases import GivenLengths, GivenRatio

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
            return self.kernels if self.kernels.index.is_unique else self.kernels.reset_index(drop=True)
        return pd.concat([self.kernels, self.database_collectives], ignore_index=True).copy()

    @property
    def collectives(self) -> pd.DataFrame:
        """The communication tasks."""
        return self.tasks.loc[lambda tasks: (tasks["role"] == "communication") & ~tasks["is_repeat"]]

    def select(
        self,
        *,
        step: int | None = None,
        rank: int | None = None,
        capture: str | None = None,
        device: str | None = None,
    ) -> "Profile":
        """Return the part of this profile that matches every given argument.

        Args:
            step: A step's number, as in `steps()`.
            rank: The number after `rank` in a capture's name, or else the number of its device.
            capture: A value of the column `capture`.
            device: A value of the column `device`, such as `npu:3`.
        """
        tables = dict(vars(self))
        for name, value in {"capture": capture, "device": device, "rank": rank}.items():
            if value is not None:
                tables = selected(tables, name, value)
        if step is not None:
            tasks, count = with_steps(Profile(**tables).tasks), len(tables["kernels"])
            tables |= {"kernels": tasks.iloc[:count], "database_collectives": tasks.iloc[count:]}
            tables = selected(tables, "step", step)
        return Profile(**tables)

    def steps(self) -> pd.DataFrame:
        """Split each step's time into compute, communication that no compute overlaps, and idle time.

        Tasks that run at the same time count once. A capture with no steps is one step. With several ranks,
        `waited_for` marks the one that the others wait for.
        """
        return step_times(self.tasks)

    def summary(self, by: str = "shape") -> pd.DataFrame:
        """Return calls and times by capture and operator, with the most time first.

        `share` is of `share_of_us`, the summed time of the compute kernels of that capture and device.

        Args:
            by: `"shape"` gives a row for each operator and shape, with its counters, and `"op"` one for
                each operator.
        """
        return summarise(self.tasks, by)

    def headroom(
        self,
        soc: str | Chip | None = None,
        by: str = "op",
        kv_len: "GivenLengths" = None,
        q_len: "GivenLengths" = None,
        ratio: "GivenRatio" = None,
    ) -> pd.DataFrame:
        """Return the share of the roof that each operator reaches, and the most that it could gain.

        The column `assumed` says what a count rests on, and `why_unknown` why a gain is missing.

        Args:
            soc: The chip. Unset, it is inferred from the core count and the clock, where they allow it.
            by: `"op"` gives a row for each operator, and `"shape"` one for each operator and shape.
            kv_len: The real key length, as in `cases`.
            q_len: The real query length of each request, as in `cases`.
            ratio: The tokens that one compressed key stands for, as in `cases`.
        """
        return headroom(self.tasks, soc, by, kv_len, q_len, ratio)

    def slow_launches(self, min_ratio: float = 2) -> pd.DataFrame:
        """Return the launches that are far slower than others of the same operator, shapes and dtypes.

        Args:
            min_ratio: How many times as long as three quarters of those launches a slow one takes.
        """
        return slow_launches(self.kernels, min_ratio)

    def short_runs(self, max_us: float = 20) -> pd.DataFrame:
        """Return the repeated sequences of short kernels, with the most that fusing each could gain.

        Args:
            max_us: The longest duration of a short kernel.
        """
        return short_runs(self.tasks, max_us)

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

    def cases(
        self, kv_len: "GivenLengths" = None, q_len: "GivenLengths" = None, ratio: "GivenRatio" = None
    ) -> "list[Case]":
        """Return the launches of built-in operators as cases. A length not given is assumed, and marked.

        Args:
            kv_len: The real key length, which a profile does not record.
            q_len: The real query length of each request.
            ratio: The tokens that one compressed key stands for. `kv_len` counts tokens before compression.
                A dict has one for each mode, as in `{"csa": 4, "hca": 128}`. A number is for `"csa"`.
        """
        from perfkit.profiles.cases import cases_of  # Only this method needs torch.

        return cases_of(self.kernels, kv_len, q_len, ratio)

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
        note = f"{len(shown)} of {len(summary):,} rows of .summary(), costliest first."
        note += " Each share is of its device's compute time. See also .steps(), .headroom() and .diagnose()."
        return as_html(repr(self), shown, [note if len(summary) else "It has no kernel launches."])
