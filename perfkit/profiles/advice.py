"""What to try about a limit. Advice is given only where the kernel and its evidence allow it."""

import re
from collections.abc import Mapping
from typing import Any

HOW_TO_COUNT = (
    "Capture with counters='pipe'; in torch_npu, profiler_level=Level1 and aic_metrics=PipeUtilization; "
    "in msprof, --task-time=l1 --ai-core=on --aic-metrics=PipeUtilization."
)
# By cause, which is a limit or a finer kind of one.
_ADVICE = {
    "cube": "Near the compute roof: do fewer products, or use an 8-bit dtype.",
    "vector": "Cut vector passes: fuse element-wise steps, avoid casts, or move work to the cube.",
    "memory in": "Read fewer bytes in larger transfers: reuse tiles, quantise, gather contiguous blocks. "
    "A busy pipe need not mean full bandwidth; the memory counters tell.",
    "memory out": "Write less: fuse with the consumer, keep partial results on chip, align the stores.",
    "bandwidth": "Its transfers are fast, so move fewer bytes: use a smaller dtype, or fuse it.",
    "scalar": "Hoist address arithmetic and use fewer, larger instructions. Scalar time includes waiting; "
    "msprof op separates the two.",
    "short": "It is too short to fill the pipes: give each launch more work, or fuse it with neighbours.",
    "taking turns": "The pipes seem to wait for each other: double-buffer, to overlap copies and arithmetic.",
    "stalls": "These counters do not show what the pipes wait for. msprof op does.",
    "waves": "Each block takes time to start: launch one for each core, and loop over the tiles in it.",
    "few blocks": "Most cores have no work: split it into more blocks.",
    "core imbalance": "Split the work more evenly or more finely.",
    "AI CPU fallback": "It did not run on an AI core: use a dtype or an operator that has an AI Core kernel.",
    "communication": "It includes waiting for other ranks: compare them, and overlap it with compute.",
    "late rank": "One launch probably waited for a late rank: find what the other ranks did at that time.",
    "scheduling": "It runs on the AI CPU by design.",
    "impossible counters": "Capture again after a warm-up: the counters may not have been reset.",
}
_FOR_FUSED = {
    "vector": "The vector steps between its products are the limit: do less work for each element.",
    "memory out": "Partial results pass between its cube and vector cores through memory: "
    "use larger tiles, and skip the blocks that need no work.",
    "short": "It is too short to fill the pipes: give each launch more work, such as a larger batch.",
    "bandwidth": "Its transfers are fast, so move fewer bytes.",
}
_FOR_ATTENTION = {
    "core imbalance": "Split the work more evenly or more finely, such as over keys for a small batch."
}
_FOR_COPIES = dict.fromkeys(
    ("memory in", "memory out", "bandwidth"), "It only moves data: avoid the copy, or copy fewer bytes."
)
_FOR_8_BITS = {
    "cube": "Near the compute roof: do fewer products.",
    "memory in": _ADVICE["memory in"].replace(" quantise,", ""),
}


def advice_for(cause: str, known: Mapping[str, Any]) -> str:
    op = known.get("op", "").lower()
    is_attention = re.search("attention|attn|mla|indexer", op)
    advice = dict(_ADVICE)
    if re.search(r"int[48]|float[48]", "".join(known.get("input_dtypes", "").split(";")[:2])):
        advice |= _FOR_8_BITS
    if is_attention or known.get("core") == "MIX_AIC":
        advice |= _FOR_FUSED
    if is_attention:
        advice |= _FOR_ATTENTION
    if re.fullmatch(r"(tensormove|\w*copy|identity|assign|concat|pack|split|(strided)?slice)(v\d)?d?", op):
        advice |= _FOR_COPIES
    return advice[cause]
