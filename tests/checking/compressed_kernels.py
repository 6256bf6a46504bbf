"""Compressed attention for the suite. `style` chooses among right ways to compute it, and `bug` adds one."""

from itertools import pairwise

import torch

TILE = 128


def compressed(bug=None, style=None, **arguments):
    query, sinks, scale = arguments["q"], arguments["sinks"], arguments["softmax_scale"]
    queries = query.flatten(0, -3)
    out = torch.full_like(queries, torch.nan if bug == "rows without keys unwritten" else 0)
    lse = torch.full(queries.shape[:2], -torch.inf if bug == "log-sum-exp of no key is -inf" else 0.0)
    sinks = {"sink dropped": sinks - torch.inf, "sink scaled": sinks * scale}.get(bug, sinks)
    sinks = sinks[:1].expand_as(sinks) if bug == "first head's sink" else sinks
    for number, q_len in enumerate(lengths_of(arguments, "q", bug)):
        first_row = _start(arguments, "q", number, bug)
        for token, row in enumerate(range(first_row, min(first_row + q_len, len(queries)))):
            window, listed = _positions(arguments, number, q_len - 1 - token, first_row, row, bug)
            parts = [_keys(arguments, "ori_kv", number, window, bug)]
            parts += [_keys(arguments, "cmp_kv", number, listed, bug)] if len(listed) else []
            if bug == "a softmax for each cache":
                results = [_attend(queries[row], keys, sinks, scale, bug, style)[0] for keys in parts]
                out[row] = sum(results) / len(results)
            elif len(keys := torch.cat(parts)):
                out[row], lse[row] = _attend(queries[row], keys, sinks, scale, bug, style)
    if not arguments.get("return_softmax_lse"):
        return out.view(query.shape), torch.zeros(1 if style == "vendor" else 0)
    lse = lse.T.contiguous() if bug == "log-sum-exp by head" else lse
    return out.view(query.shape), lse.view(*query.shape[:-3], 1, *query.shape[-3:-1])


def lengths_of(arguments, side, bug=None):
    if side not in arguments:
        return []
    if f"seqused_{side}" in arguments and bug != "seqused ignored":
        return arguments[f"seqused_{side}"].tolist()
    if f"cu_seqlens_{side}" in arguments:
        sums = _prefix_sums(arguments, side, bug)
        return [stop - start for start, stop in pairwise(sums)]
    return [arguments[side].shape[1]] * len(arguments[side])


def _prefix_sums(arguments, side, bug):
    sums = arguments[f"cu_seqlens_{side}"].tolist()
    return [0, *sums[:-1]] if bug == f"{side} prefix sums read without the zero" else sums


def _start(arguments, side, number, bug):
    if f"cu_seqlens_{side}" in arguments:
        return _prefix_sums(arguments, side, bug)[number]
    return number * arguments[side].shape[1]


def _positions(arguments, number, later_rows, first_row, row, bug):
    """The positions that a query reads in each cache."""
    kv_len = lengths_of(arguments, "ori_kv", bug)[number]
    position = row - first_row if bug == "mask aligned top left" else kv_len - 1 - later_rows
    left, right = arguments["ori_win_left"], arguments["ori_win_right"]
    left, right = {0: (-1, -1), 3: (-1, 0), 4: (left, right)}[arguments["ori_mask_mode"]]
    if bug == "window always 128":
        left, right = 127, 0
    start, stop = 0 if left < 0 else position - left, kv_len if right < 0 else position + right + 1
    start += {"window starts one early": -1, "window starts one late": 1}.get(bug, 0)
    stop = min(stop, kv_len) + {"window ends one early": -1, "window ends one late": 1}.get(bug, 0)
    if bug == "last query's window":
        start, stop = kv_len - 128, kv_len
    if bug == "window starts at its page":
        start -= start % arguments["ori_kv"].shape[1]
    window = torch.arange(max(0, start), max(0, start, stop))
    if "cmp_kv" not in arguments or bug == "compressed keys ignored":
        return window, window[:0]

    ratio, length = arguments["cmp_ratio"], lengths_of(arguments, "cmp_kv", bug)[number]
    residuals = arguments.get("cmp_residual_kv")
    residual = 0 if residuals is None or bug == "residual ignored" else int(residuals[number])
    tokens = length * ratio + residual - later_rows
    tokens += {"key visible a token early": 1, "key visible a token late": -1}.get(bug, 0)
    tokens += ratio - 1 if bug == "key visible from its first token" else 0
    visible = tokens // ratio + {"one compressed key more": 1, "one compressed key fewer": -1}.get(bug, 0)
    is_masked = arguments["cmp_mask_mode"] == 3 or bug == "compressed keys always masked"
    visible = max(0, visible) if is_masked and bug != "no compressed mask" else length
    listed = torch.arange(visible)
    if "cmp_sparse_indices" in arguments and bug != "indices ignored":
        indices = arguments["cmp_sparse_indices"].flatten(0, -2)
        listed = _listed(indices[first_row if bug == "first token's indices" else row].long(), visible, bug)
    if bug == "overlap removed":
        listed = listed[listed * ratio < start]
    return window, listed[1:] if bug == "first compressed key dropped" else listed


def _listed(entries, visible, bug):
    entries = entries[: -1 if bug == "last entry dropped" else visible]
    if bug == "padding is key 0":
        return entries[entries < visible].clamp(min=0)
    is_unread = entries < 0 if bug == "entries after -1 read" else (entries < 0).cumsum(0) > 0
    is_hidden = entries >= visible
    if bug == "stops at a hidden key":
        is_hidden = is_hidden.cumsum(0) > 0
    return entries[~is_unread if bug == "indices trusted" else ~is_unread & ~is_hidden]


def _keys(arguments, side, number, positions, bug):
    cache = arguments["ori_kv" if bug == "one cache for both" else side]
    if arguments["layout_kv"] == "PA_BBND":
        is_original = (side == "ori_kv") != (bug == "tables swapped")
        table = arguments["ori_block_table" if is_original else "cmp_block_table"]
        pages = table[0 if bug == "first request's block table" else number].long()
        page_size = arguments["ori_kv" if bug == "one page size for both" else side].shape[1]
        slots = pages[positions // page_size % len(pages)] * cache.shape[1] + positions % page_size
    else:
        slots = _start(arguments, side, number, bug) + positions
    keys = cache.reshape(-1, 512)
    # A bug that reads past the end gets other keys, as it would on a device.
    return keys[slots % len(keys)]


def _attend(query, keys, sinks, scale, bug, style):
    width = 448 if bug == "last 64 values not in the key" else 512
    dots = query[:, :width].float() @ keys[:, :width].float().T
    logits = (dots.to(query.dtype) * scale).float() if style == "16-bit" else dots * scale
    values = keys.float()
    if bug == "last 64 values not in the value":
        values[:, 448:] = 0
    largest, total, out = sinks.clone(), sinks.isfinite().float(), torch.zeros(len(query), 512)
    if bug == "no max subtracted":
        largest, total = torch.zeros_like(sinks), sinks.exp()
    tile = TILE if style == "vendor" else len(keys)
    for start in range(0, len(keys), tile):
        part = logits[:, start : start + tile]
        new_largest = largest if bug == "no max subtracted" else torch.maximum(largest, part.amax(1))
        decay, weights = (largest - new_largest).exp(), (part - new_largest[:, None]).exp()
        total = total * decay + weights.sum(1)
        if bug == "sink in every tile" and start:
            total += (sinks - new_largest).exp()
        weights = weights if style is None else weights.to(query.dtype).float()
        out = out if bug == "output not rescaled" else out * decay[:, None]
        out, largest = out + weights @ values[start : start + tile], new_largest
    lse = logits.logsumexp(1) if bug == "sink missing from the log-sum-exp" else largest + total.log()
    return out / total[:, None], {"max as the log-sum-exp": largest, "base 2": lse * 1.442695}.get(bug, lse)
