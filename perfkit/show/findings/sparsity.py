"""When sparse attention and 8-bit caches save time: predicted for a chip, and measured on this machine."""

import math
from collections.abc import Callable
from itertools import groupby

import pandas as pd

from perfkit.core.results import Status, require_columns
from perfkit.display import text
from perfkit.errors import ContractError
from perfkit.show.findings.crossovers import faster_from
from perfkit.show.findings.prose import Finding, together
from perfkit.show.series import listed, origin_of
from perfkit.stats.codes import VerdictCode

OP = "findings.sparse_answer"


def sparse_answer(
    decode: pd.DataFrame, step: pd.DataFrame, against_dense: pd.DataFrame, against_16_bits: pd.DataFrame
) -> Finding:
    """Say in five sentences when sparse attention and 8 bits pay: three predicted, and two measured.

    Args:
        decode: The table of `pk.decode_attention` over contexts. It must include the batch of `step`.
        step: The table of `pk.decode_attention` for one batch and one context.
        against_dense: The table of `pk.compare` for sparse attention against dense, over contexts.
        against_16_bits: The same for the int8 indexer against the 16-bit one. It must come from this machine,
            since the sentence names this processor's instructions.
    """
    for table in (decode, step):
        require_columns(OP, table, ("layers", "step_us", "cache_bytes", "memory_share"))
    for table in (against_dense, against_16_bits):
        require_columns(OP, table, ("kv_len", "contender", "baseline", "verdict", "verdict_code"))
    sizes = step[["batch", "kv_len"]].drop_duplicates()
    if len(sizes) != 1 or not sizes["batch"].isin(decode["batch"]).all():
        reason = "expected one context, and one batch that is also in decode"
        raise ContractError(OP, "step", sizes.to_dict("list"), reason)
    predicted = [_crossovers(decode, step["batch"].iloc[0]), _step_times(step), _eight_bits(step)]
    machine = f"{listed(against_dense['device'])} ({listed(against_dense['chip'])})"
    if not against_dense["device"].str.startswith("npu").all():
        machine += ", which is no evidence about an NPU"
    measured = [
        f"Measured here on {machine}: sparse attention {_outcome(against_dense, 'dense')}.",
        f"Here the int8 indexer {_outcome(against_16_bits, 'the 16-bit one')}{_int8_cause(against_16_bits)}.",
    ]
    return together(*predicted, " ".join(measured))


def has_int8_product() -> bool:
    """Return whether the CPU kernels multiply int8 matrices as int8, and not as floats."""
    from perfkit.kernels.cpu import product  # It loads Numba, which other findings do not need.

    return product.HAS_INT8_UNITS


def _for_each_model(rows: pd.DataFrame, describe: Callable[[pd.DataFrame], str]) -> str:
    """Return each model's description with its name, or the one description that all of them share."""
    described = {name: describe(model) for name, model in rows.groupby("name", sort=False)}
    if len(described) > 1 and len(shared := set(described.values())) == 1:
        return f"{shared.pop()} for {' and '.join(map(str, described))}"
    return ", and ".join(f"{words} for {name}" for name, words in described.items())


def _crossovers(decode: pd.DataFrame, batch: int) -> str:
    sparse = decode[decode["variant"] == "sparse"].sort_values("kv_len", kind="stable")
    sentence = (
        f"As {origin_of(sparse)}: at TP{sparse['tensor_parallel'].iloc[0]} and batch {batch}, "
        f"sparse attention beats dense {_for_each_model(sparse[sparse['batch'] == batch], _winning_contexts)}"
    )
    # The batch can reverse the answer, so give the other end of its range too.
    other = max(sparse["batch"], key=lambda size: abs(math.log(size / batch)))
    if other != batch:
        contexts = _for_each_model(sparse[sparse["batch"] == other], _winning_contexts)
        sentence += f"; at batch {other} it wins {contexts}"
    return f"{sentence}."


def _winning_contexts(rows: pd.DataFrame) -> str:
    contexts = rows["kv_len"].to_numpy(float)
    likely, earliest, latest = (
        faster_from(contexts, rows[name].to_numpy(float)) for name in ("speedup", "speedup_hi", "speedup_lo")
    )
    first = text(max(earliest, contexts[0]))
    if likely == math.inf and (rows["speedup"] > 1).any():
        return "at some contexts but not at the longest"
    if likely == math.inf:
        never = "at none of the contexts"
        return never if earliest == math.inf else f"probably {never} (at best from {first})"
    if latest == -math.inf:
        return "at every context"
    last = "never" if latest == math.inf else text(latest)
    return f"from context {text(max(likely, contexts[0]))} (range {first} to {last})"


def _step_times(step: pd.DataFrame) -> str:
    def describe(model: pd.DataFrame) -> str:
        step_ms = model.set_index("variant")["step_us"] / 1e3
        return f"{text(step_ms['sparse'])} ms sparse against {text(step_ms['dense'])} ms dense"

    return (
        f"At batch {step['batch'].iloc[0]} and context {text(step['kv_len'].iloc[0])}, a decode step's "
        f"attention over all layers is predicted to take {_for_each_model(step, describe)}."
    )


def _eight_bits(step: pd.DataFrame) -> str:
    def speed(model: pd.DataFrame) -> str:
        row = model.set_index("variant").loc["8-bit sparse"].to_dict()
        return {
            "faster": f"{row['speedup']:.2f}× faster",
            "slower": f"{1 / row['speedup']:.2f}× slower",
            "same": "no faster",
        }.get(row["verdict"], f"{row['speedup']:.2f}× as fast (no clear difference)")

    def cache(model: pd.DataFrame) -> str:
        before, after = (
            f"{text(row['cache_bytes'] / 1e9)} GB"
            + (" (too large for the chip)" if row["memory_share"] > 1 else "")
            for row in model.set_index("variant").loc[["sparse", "8-bit sparse"]].to_dict("records")
        )
        return f"from {before} to {after}"

    return (
        f"With {listed(step['quant'])} caches, that sparse step is predicted to be "
        f"{_for_each_model(step, speed)}; a rank's cache shrinks {_for_each_model(step, cache)}."
    )


def _contenders(comparison: pd.DataFrame) -> pd.DataFrame:
    return comparison[comparison["contender"] != comparison["baseline"]].sort_values("kv_len")


def _outcome(comparison: pd.DataFrame, rival: str) -> str:
    """Return at which contexts the contender is faster or slower, as the rest of a sentence."""
    rows = _contenders(comparison)
    doubt = _doubt(comparison)
    if rows["speedup"].isna().all():
        return f"was not timed beside {rival}{doubt}"
    parts: list[str] = []
    for verdict, exponent in (("faster", 1), ("slower", -1)):
        factors = rows.loc[rows["verdict"] == verdict, "speedup"] ** exponent
        if len(factors):
            size = " to ".join(dict.fromkeys(f"{factor:.2f}×" for factor in (factors.min(), factors.max())))
            than = "" if parts else f" than {rival}"
            parts.append(f"{size} {verdict}{than} at context {_contexts_with(rows, verdict)}")
    if parts:
        is_complete = rows["verdict"].isin(["faster", "slower"]).all()
        return f"is {', and '.join(parts)}" + (
            "" if is_complete else f", with no clear winner elsewhere{doubt}"
        )
    if (rows["verdict"] == "same").all():
        return f"is as fast as {rival}"
    return f"is not clearly faster or slower than {rival}{doubt}"


def _doubt(comparison: pd.DataFrame) -> str:
    """Return in brackets why some rows have no verdict, or nothing if their intervals explain it."""
    codes = set(comparison["verdict_code"].dropna()) - {VerdictCode.NONE}
    if statuses := listed(comparison.loc[comparison["status"] != Status.OK, "status"]):
        return f" (some rows have the status {statuses})"
    if VerdictCode.WAITING in codes:
        return " (the machine was busy)"
    return f" (verdict code {', '.join(sorted(codes))})" if codes else ""


def _contexts_with(rows: pd.DataFrame, verdict: str) -> str:
    """Return the contexts that have this verdict, with neighbours joined into ranges."""
    ranges = []
    for value, run in groupby(rows.to_dict("records"), key=lambda row: str(row["verdict"])):
        contexts = [text(row["kv_len"]) for row in run]
        if value == verdict:
            ranges.append(" to ".join(dict.fromkeys([contexts[0], contexts[-1]])))
    return " and ".join(ranges)


def _int8_cause(comparison: pd.DataFrame) -> str:
    rows = _contenders(comparison).dropna(subset="speedup")
    if rows.empty or not ((rows["device"] == "cpu") & rows["variant"].str.startswith("tiled")).all():
        return ""
    if has_int8_product():
        expected, fact = "faster", "this CPU multiplies int8 directly, with AVX-512 VNNI"
    else:
        expected, fact = (
            "slower",
            "this CPU has no AVX-512 VNNI, so it multiplies in float32",
        )
    is_the_cause = set(rows["verdict"]) & {"faster", "slower"} == {expected}
    return f"; it is {expected} because {fact}" if is_the_cause else f"; {fact}"
