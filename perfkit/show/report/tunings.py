"""What a report says of a tuning."""

import dataclasses
from functools import partial

import pandas as pd

from perfkit.core.results import NOT_AN_NPU
from perfkit.core.variant import Variant
from perfkit.plain import plain
from perfkit.privacy import masked
from perfkit.show import plot
from perfkit.show.report import parts, reproduce
from perfkit.show.report.parts import Figure, Part, Table, count
from perfkit.show.report.privacy import Mask
from perfkit.tuner.tuning import Tuning


def tuning_part(given: Tuning, mask: Mask) -> Part:
    """An `env` may hold a token or a path, and is the same for every tiling. So only its names are shown."""

    def table(rows: pd.DataFrame) -> pd.DataFrame:
        labels = rows["variant"].str.replace(reproduce.ENV_MARK, "", regex=True).str.removesuffix("()")
        rows = rows.assign(variant=labels).drop(columns="definition", errors="ignore")
        for name in ("tiling", *given.fields):
            if name in rows:
                rows[name] = rows[name].map(partial(plain, as_text=masked), na_action="ignore")
        return mask.table(rows)

    # A loaded tuning's tables are masked and its variants are not. Both must end as the same text.
    best, default = (
        Variant(mask.text(variant.name), **mask.value(plain(variant.tiling, masked)))
        for variant in (given.best, given.default)
    )
    trials, tilings = table(given.trials), table(given.tilings)
    own = dataclasses.replace(given, best=best, default=default, trials=trials, tilings=tilings)
    finding, cases = repr(own).splitlines(), trials["case"].unique()
    finding[-1] += f" {NOT_AN_NPU}" * (not trials["device"].str.startswith("npu").all())
    figures = [
        Figure(
            "The best speed-up found at each value. Losers had few samples.", partial(plot.tiling_map, own)
        ),
        Figure("How much each tiling field matters.", partial(plot.field_importance, own)),
    ]
    pair = pd.concat(trials.assign(variant=one.label, definition=one.label) for one in (default, best))
    settings = reproduce.settings_of(trials)
    code = reproduce.rerun(
        pair,
        f"print(pk.compare(pk.sweep(cases, variants{settings}))[['variant', 'speedup', 'verdict']])",
        f"# To search again: pk.tune(cases, variants[0]{settings})",
    )
    if given.best.env:
        code.insert(0, f"Give the variants their env again: {mask.text(', '.join(given.best.env))}.")
    return Part(
        f"Tuning of {default.label} on {cases[0] if len(cases) == 1 else count(len(cases), 'case')}",
        finding,
        figures if own.fields else [],
        [
            "Speed-ups here are the search's own estimates. The finding's comes from fresh samples.",
            Table("tilings", tilings, tilings[["variant", "speedup", "status"]]),
        ],
        parts.accuracy(trials),
        parts.untimed(trials),
        parts.environment(trials),
        code,
    )
