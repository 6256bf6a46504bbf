"""Sparse attention for the suite. `style` chooses among right ways to compute it, and `bug` adds one bug."""

import torch

from tests.checking.common import decoded, sequences, visible_keys

TILE = 32


def attention(bug=None, style=None, **arguments):
    query, dtype = arguments["query"], arguments["query"].dtype
    is_quantised = "key_quant_mode" in arguments
    if is_quantised:
        queries, keys = query.flatten(0, -3), _unpacked(arguments["key"], dtype, bug)
    elif "key_rope" not in arguments:
        queries, keys = query.flatten(0, -3), arguments["key"].view(-1, 512)
    else:
        queries = torch.cat([query, arguments["query_rope"]], -1).flatten(0, -3)
        keys = torch.cat([arguments["key"], arguments["key_rope"]], -1).view(-1, 576)
    indices = arguments["sparse_indices"].flatten(0, -2).long()
    scale = 576**-0.5 if bug == "scale from the head size" else arguments["scale_value"]

    rows, heads = queries.shape[:2]
    out = torch.full(
        (rows, heads, 512), torch.nan if bug == "rows without keys unwritten" else 0, dtype=dtype
    )
    largest, total = torch.zeros(2, rows, heads)
    for sequence in sequences(arguments, arguments["layout_kv"], arguments["actual_seq_lengths_kv"], bug):
        for row in sequence.rows:
            visible = visible_keys(arguments, sequence, row, bug)
            if visible == 0:
                continue
            entries = indices[sequence.rows.start if bug == "first token's indices" else row]
            positions, counts = _listed(entries, arguments["sparse_block_size"], sequence, visible, bug)
            listed = keys[sequence.slots[positions.clamp(0, len(sequence.slots) - 1)]]
            if bug == "padding is a key of zeros":
                listed = listed * (positions >= 0)[:, None]
            logits = _logits(queries[row], listed, scale, bug, style)
            attend = _online if style == "online" else _at_once
            out[row], largest[row], total[row] = attend(
                logits, counts, listed[:, :512], arguments.get("sinks"), bug, style
            )
    if bug == "last head of an odd count skipped":
        out[:, heads // 2 * 2 :] = 0
    out = out.view(*query.shape[:-1], 512)
    if is_quantised and "return_softmax_lse" not in arguments:
        return out
    if "return_softmax_lse" not in arguments:
        return out, torch.empty(0), torch.empty(0)
    largest = largest + total.log() if bug == "log-sum-exp as the max" else largest
    shape = (*query.shape[:-3], 1, *query.shape[-3:-1])
    return out, largest.view(shape), total.view(shape)


def _unpacked(packed, dtype, bug):
    raw = packed.view(torch.uint8).view(-1, 656)
    latent = decoded(raw[:, :512].view(torch.float8_e5m2 if bug == "e4m3 read as e5m2" else packed.dtype))
    rope = raw[:, 512:640].contiguous().view(torch.bfloat16 if bug == "rope always bfloat16" else dtype)
    scales = raw[:, 640:].contiguous().view(torch.float32)
    scales = scales[:, :1] if bug == "first group's scale" else scales.repeat_interleave(128, 1)
    return torch.cat([(latent * scales).to(dtype), rope.to(dtype)], -1)


def _listed(entries, block_size, sequence, visible, bug):
    """The listed positions, and whether each of them counts."""
    if bug == "last entry dropped":
        entries = entries[:-1]
    if bug == "block numbers read as positions":
        block_size = 1
    positions = (entries[:, None] * block_size + torch.arange(block_size)).flatten()
    is_padding = positions < 0
    is_hidden = positions >= visible
    if bug == "blocks not trimmed at the edge":
        is_hidden = positions // block_size * block_size >= visible
    if bug == "stops at a hidden key":
        is_hidden = is_hidden.cumsum(0) > 0
    if bug == "hidden keys clamped":
        return positions.clamp(max=visible - 1), ~is_padding
    if bug == "indices trusted":
        return positions, ~is_padding
    if bug in ("padding is key 0", "padding is a key of zeros"):
        return positions, ~is_hidden
    if bug == "padding wraps to the last key":
        return positions % sequence.kv_len, ~is_hidden
    return positions, ~is_padding & ~is_hidden


def _logits(query, keys, scale, bug, style):
    def product(left, right):
        return left.float() @ right.float().T

    if style == "16-bit":
        return (product(query, keys).to(query.dtype) * scale).float()
    if style == "16-bit, scaled first":
        parts = [product(query[:, part] * scale, keys[:, part]) for part in (slice(512), slice(512, None))]
        return (parts[0].to(query.dtype) + parts[1].to(query.dtype)).float()
    if bug == "rope forgotten":
        return scale * product(query[:, :512], keys[:, :512])
    if bug == "last 64 values taken for rope":
        return scale * product(query[:, :448], keys[:, :448])
    if bug == "float8 query":
        query = query.float().clamp(-448, 448).to(torch.float8_e4m3fn)
    return scale * product(query, keys)


def _at_once(logits, counts, values, sinks, bug, style):
    unmasked, logits = logits, logits.masked_fill(~counts, -100 if bug == "masked with -100" else -torch.inf)
    if sinks is not None and bug != "sinks ignored":
        logits = torch.cat([logits, sinks[:, None]], 1)
    if bug == "logits clamped in place of the max":
        logits = logits.clamp(max=80)
    largest = (unmasked if bug == "max taken before the mask" else logits).amax(1)
    if bug == "max starts at 0":
        largest = largest.clamp(min=0)
    if bug == "no max subtracted":
        largest = torch.zeros_like(largest)
    weights = (logits - largest[:, None]).exp()
    total = weights.sum(1)
    weights = weights[:, : len(values)] / total[:, None]
    if style is not None:
        weights = weights.to(values.dtype).float()
    return weights @ values.float(), largest, total


def _online(logits, counts, values, sinks, bug, style):
    logits = logits.masked_fill(~counts, -torch.inf)
    largest = torch.full((len(logits),), -torch.inf if bug == "masked first tile gives NaN" else -1e30)
    total, out = torch.zeros(len(logits)), torch.zeros(len(logits), 512)
    for start in range(0, len(values), TILE):
        tile = logits[:, start : start + TILE]
        new_largest = torch.maximum(largest, tile.amax(1))
        if bug == "max from the first tile only" and start:
            new_largest = largest
        decay, weights = (largest - new_largest).exp(), (tile - new_largest[:, None]).exp()
        total = total * decay + weights.sum(1)
        out = out if bug == "output not rescaled" else out * decay[:, None]
        out = out + weights.to(values.dtype).float() @ values[start : start + TILE].float()
        largest = new_largest
    return out / total[:, None], largest, total
