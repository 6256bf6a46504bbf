"""What the suite's kernels share. They follow the operators' definitions, and use none of perfkit's code."""

from typing import NamedTuple

import torch

import perfkit as pk
from perfkit.devices import find_device
from perfkit.workers.checking import LoadedCase
from perfkit.workers.settings import checked_settings


def load(case, seed=0, tolerance=None):
    settings = checked_settings("test", "warm", None, None, None, seed, None, tolerance)
    return LoadedCase(case, find_device("cpu"), settings)


def decoded(stored):
    """8-bit values as float32. torch has no hifloat8, so that comes from the public `dequantise`."""
    if stored.dtype == torch.uint8:
        return pk.dequantise(stored, torch.ones(stored.shape[:-1]))
    return stored.float()


class Sequence(NamedTuple):
    rows: range
    kv_len: int
    slots: torch.Tensor
    """Where each key position lies in the flattened cache, for every position that has memory."""
    residual: int


def sequences(arguments, layout, kv_lens, bug=None):
    query, key = arguments["query"], arguments["key"]
    q_lens, kv_lens = arguments["actual_seq_lengths_query"].tolist(), kv_lens.tolist()
    for number, (q_len, kv_len) in enumerate(zip(q_lens, kv_lens, strict=True)):
        if arguments["layout_query"] == "TND":
            rows = range(q_lens[number - 1] if number else 0, q_len)
        else:
            q_len = query.shape[1] if bug == "query lengths ignored" else q_len
            rows = range(number * query.shape[1], number * query.shape[1] + q_len)
        if layout == "TND":
            start = kv_lens[number - 1] if number else 0
            kv_len -= start
            slots = torch.arange(0 if bug == "TND key offset forgotten" else start, len(key))
        elif layout == "BSND":
            slots = number * key.shape[1] + torch.arange(key.shape[1])
        else:
            pages = arguments["block_table"][0 if bug == "first request's block table" else number].long()
            if bug == "pages taken to be in order":
                pages = (pages[0] + torch.arange(len(pages))) % len(key)
            slots = (pages[:, None] * key.shape[1] + torch.arange(key.shape[1])).flatten()
        if bug == "key length rounded up to a page":
            kv_len = -(-kv_len // key.shape[1]) * key.shape[1]
        residuals = arguments.get("cmp_residual_k", [0] * len(q_lens))
        yield Sequence(
            rows, kv_len, slots, int(residuals[0 if bug == "first request's residual" else number])
        )


def visible_keys(arguments, sequence, row, bug=None):
    is_causal = arguments["sparse_mode"] == 3 or bug == "always causal"
    if not is_causal or bug == "no causal mask":
        return sequence.kv_len
    if bug == "mask aligned top left":
        return min(sequence.kv_len, row - sequence.rows.start + 1)
    shift = {"mask one too wide": 1, "mask one too narrow": -1}.get(bug, 0)
    ratio = 1 if bug == "ratio ignored" else arguments.get("cmp_ratio", 1)
    residual = 0 if bug in ("residual ignored", "ratio ignored") else sequence.residual
    tokens = sequence.kv_len * ratio + residual - (sequence.rows.stop - 1 - row)
    tokens += {"key visible one token early": 1, "key visible one token late": -1}.get(bug, 0)
    return min(max(0, tokens // ratio + shift), sequence.kv_len)


def keeping(kernel, name, key_of):
    """A kernel that keeps a copy of one input, as if it had packed or converted it once."""
    kept = {}

    def run(**arguments):
        copy = kept.setdefault(key_of(arguments[name]), arguments[name].clone())
        return kernel(**arguments | {name: copy})

    return run


def by_shape(tensor):
    return tensor.shape


def by_address(tensor):
    return tensor.data_ptr()


def by_address_and_version(tensor):
    return tensor.data_ptr(), tensor._version


def by_value(tensor):
    return tensor.contiguous().view(torch.uint8).numpy().tobytes()
