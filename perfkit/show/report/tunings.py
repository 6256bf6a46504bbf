"""The report of a tuning."""

import dataclasses
from functools import partial

import pandas as pd

from perfkit.core.results import NOT_AN_NPU
from perfkit.core.variant import OPTIONS, Variant, function_path
from perfkit.plain import plain
from perfkit.privacy import masked
from perfkit.show import plot
from perfkit.show.report import parts, reproduce, scripts
from perfkit.show.report.calls import arguments, options_of
from perfkit.show.report.parts import Figure, Part, Table, count
from perfkit.show.report.privacy import Mask
from perfkit.show.report.recorded import ENV_MARK, are_literals, variants_in
from perfkit.tuner.space import UNSET, ordered
from perfkit.tuner.tuning import Tuning


def tuning_part(tuning: Tuning, mask: Mask) -> Part:
    """Return the part for a tuning. Of an `env` it shows only the names, since a value may be a token."""

    def table(rows: pd.DataFrame) -> pd.DataFrame:
        labels = rows["variant"].str.replace(ENV_MARK, "", regex=True).str.removesuffix("()")
        rows = rows.assign(variant=labels).drop(columns="definition", errors="ignore")
        for name in ("tiling", *tuning.fields):
            if name in rows:
                rows[name] = rows[name].map(partial(plain, as_text=masked), na_action="ignore")
        return mask.table(rows)

    # A loaded tuning's tables are masked and its variants are not. Both must end as the same text.
    best, default = (
        Variant(mask.text(variant.name), **mask.value(plain(variant.tiling, masked)))
        for variant in (tuning.best, tuning.default)
    )
    trials = table(tuning.trials)
    tilings = table(tuning.tilings)
    shown = dataclasses.replace(tuning, best=best, default=default, trials=trials, tilings=tilings)
    cases = trials["case"].unique()
    pair = pd.concat(
        trials.drop_duplicates("case").assign(variant=variant.label, definition=variant.label)
        for variant in dict.fromkeys([default, best])
    )
    if tuning.best.function is not None:
        pair["function"] = function_path(tuning.best)
    finding = repr(shown).splitlines()
    if winner := variants_in(pair)[best.label]:
        (symbol,) = reproduce.function_symbols([winner])
        finding[0] = finding[0].replace(shown.code, f"pk.{reproduce.variant_code(best, symbol)}", 1)
    if not trials["device"].str.startswith("npu").all():
        finding[-1] += f" {NOT_AN_NPU}"
    figures = [
        Figure(
            "The best speed-up found at each value. Slow tilings had few samples.",
            partial(plot.tiling_map, shown),
        ),
        Figure("How much each tiling field matters.", partial(plot.field_importance, shown)),
    ]
    if env := tuning.best.env:
        # The mark only tells the script that there is an env.
        pair["definition"] = (pair["definition"] + "(env=<00000000>)").str.replace(")(env=", ", env=")
        pair["env_names"] = [mask.value(list(env))] * len(pair)
    # A tuning samples all its cases in the same rounds.
    pair = mask.for_script(pair.assign(run="one", baseline=default.label))
    options = options_of(pair.iloc[0].to_dict())
    if effort := options.pop("effort", None):
        options |= {"call_limit_s": effort.budget_s} | (
            {"timeout_s": effort.timeout_s} if effort.timeout_s else {}
        )
    search = f"# To search again: pk.tune(cases, variants[0]{arguments(options)}{_space_of(tuning, tilings)})"
    code = scripts.of_comparison(pair, last_lines=[search])
    return Part(
        f"Tuning of {default.label} on {cases[0] if len(cases) == 1 else count(len(cases), 'case')}",
        finding,
        figures if shown.fields else [],
        [
            "Speed-ups here are estimates from the search. The finding's comes from fresh samples.",
            Table("tilings", tilings, tilings[["variant", "speedup", "status"]]),
        ],
        parts.accuracy(trials),
        parts.untimed(trials),
        parts.environment(trials),
        code,
    )


def _space_of(tuning: Tuning, tilings: pd.DataFrame) -> str:
    """Return the values that were tried as a `space=` argument, since a tuning does not record its space."""
    space = {name: ordered(plain(tilings[name].dropna().tolist())) for name in tuning.fields}
    # A column of integers with a gap holds floats.
    space = {
        name: [int(value) if isinstance(value, float) and value.is_integer() else value for value in values]
        for name, values in space.items()
        if values
    }
    options = {
        name.partition(".")[2]: [None if value == UNSET else value for value in space.pop(name)]
        for name in list(space)
        if name.startswith(f"{OPTIONS}.")
    }
    axes = space | ({OPTIONS: options} if options else {})
    return f", space={axes!r}" if axes and are_literals(axes) else ""
