"""An indexer for the suite. `style` chooses among right ways to compute it, and `bug` adds one bug."""

import torch

from tests.checking.common import decoded, sequences, visible_keys


def indexer(bug=None, style=None, **arguments):
    query, topk = arguments["query"], arguments["sparse_count"]
    is_quantised = "key_dequant_scale" in arguments
    queries = decoded(query).flatten(0, -3)
    keys = decoded(arguments["key"]).view(-1, 128)
    weights = arguments["weights"].float().flatten(0, -2)
    if bug == "int8 read as unsigned":
        keys = arguments["key"].view(torch.uint8).float().view(-1, 128)
    if is_quantised:
        query_scales = arguments["query_dequant_scale"].float().flatten(0, -2)
        key_scales = arguments["key_dequant_scale"].float().view(-1, 1)
        if bug == "one key scale for a page":
            key_scales = key_scales[::16].repeat_interleave(16, 0)
        queries = queries if bug == "query scale forgotten" else queries * query_scales[..., None]
        keys = keys if bug == "key scale forgotten" else keys * key_scales
    if style == "16-bit":
        queries, keys, weights = (each.to(arguments["weights"].dtype) for each in (queries, keys, weights))

    indices = torch.full((len(queries), topk), 0 if bug == "padded with 0" else -1, dtype=torch.int32)
    values = torch.full(indices.shape, 0 if bug == "values padded with 0" else -torch.inf)
    for sequence in sequences(arguments, arguments["layout_key"], arguments["actual_seq_lengths_key"], bug):
        request_keys = keys[sequence.slots[: sequence.kv_len]]
        for row in sequence.rows:
            visible = visible_keys(arguments, sequence, row, bug)
            row_weights = weights[sequence.rows.start if bug == "first token's weights" else row]
            scores = _scores(queries[row], request_keys, row_weights, bug, style)
            scores[visible:] = 0 if bug == "masked with 0" else -torch.inf
            best = _best(scores, min(topk, visible), bug, style)
            indices[row, : len(best)] = sequence.slots[best] if bug == "cache slots returned" else best
            values[row, : len(best)] = scores[best.sort().values if bug == "values in key order" else best]
    indices = indices.view(*query.shape[:-2], 1, topk)
    if is_quantised:
        return indices
    return indices, (values.view(indices.shape) if "return_value" in arguments else torch.empty(0)).to(
        query.dtype
    )


def _scores(query, keys, weights, bug, style):
    dots = (query.float() @ keys.float().T).to(query.dtype)
    if bug == "relu after the weights":
        return (weights[:, None] * dots).relu().sum(0)
    dots = dots if bug == "no relu" else dots.relu()
    if bug == "dots saturate at 127":
        dots = dots.clamp(max=127)
    if bug == "last head dropped":
        dots, weights = dots[:-1], weights[:-1]
    scores = (weights[:, None] * dots).sum(0).float()
    if bug == "last partial tile skipped":
        scores[len(scores) // 64 * 64 :] = -1e30
    if bug == "float8 scores":
        scores = (scores / 16).to(torch.float8_e5m2).float()
    if style == "bfloat16 ranks":
        scores = scores.bfloat16().float()
    if style == "truncated ranks":
        scores = (scores.view(torch.int32) & -65536).view(torch.float32)
    return scores


def _best(scores, count, bug, style):
    if bug == "ranked by integer bits":
        return scores.view(torch.int32).topk(count).indices
    if bug == "scores clamped at 0":
        return torch.where(scores.isinf(), scores, scores.clamp(min=0)).topk(count).indices
    if bug == "half of top-k from each tile":
        tiles = scores.tensor_split(4)
        cuts = [tile.topk(min(len(tile), count // 2)).values[-1].expand(len(tile)) for tile in tiles]
        return scores.masked_fill(scores < torch.cat(cuts), -1e30).topk(count).indices
    if bug == "best key lost in the merge":
        return scores.topk(count + 1).indices[1:]
    best = scores.topk(count).indices
    return best.sort().values if style == "in key order" else best
