"""The vendor's attention operators and perfkit's Triton kernels, computed by the CPU references."""

import sys
import traceback
from collections import OrderedDict
from functools import partial
from itertools import pairwise
from types import ModuleType

import torch

from perfkit.kernels.triton import target
from perfkit.operators.attention.reference import reference as attention
from perfkit.operators.compressed_attention.reference import reference as compressed_attention
from perfkit.operators.dense_attention.reference import reference as dense_attention
from perfkit.operators.indexer.reference import reference as indexer
from torch_npu.tensors import (
    content_of,
    mapped,
    on_device,
    on_host,
    submit,
    task_of,
    tensors_in,
    vendor_launch,
)
from torch_npu.timeline import Task, board, on_the_board

_LIMITS = "int pre_tokens=9223372036854775807, int next_tokens=9223372036854775807"
_INDEXER = (
    "*, Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_key=None, "
    'Tensor? block_table=None, str layout_query="BSND", str layout_key="BSND", int sparse_count=2048, '
    f"int sparse_mode=3, {_LIMITS}"
)
_LENGTHS = (
    "Tensor? block_table=None, Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_kv=None"
)
_ATTENTION = (
    'int sparse_block_size=1, str layout_query="BSND", str layout_kv="BSND", int sparse_mode=3, '
    f"{_LIMITS}, int attention_mode=0"
)
SCHEMAS = {
    "npu_lightning_indexer": (
        f"(Tensor query, Tensor key, Tensor weights, {_INDEXER}, bool return_value=False) -> (Tensor, Tensor)"
    ),
    "npu_quant_lightning_indexer": (
        "(Tensor query, Tensor key, Tensor weights, Tensor query_dequant_scale, Tensor key_dequant_scale, "
        f"int query_quant_mode, int key_quant_mode, {_INDEXER}, int? query_dtype=None, int? key_dtype=None) "
        "-> Tensor"
    ),
    "npu_sparse_flash_attention": (
        f"(Tensor query, Tensor key, Tensor? value, Tensor sparse_indices, float scale_value, *, {_LENGTHS}, "
        f"Tensor? query_rope=None, Tensor? key_rope=None, {_ATTENTION}, bool return_softmax_lse=False, "
        "Tensor? sinks=None) -> (Tensor, Tensor, Tensor)"
    ),
    "npu_kv_quant_sparse_flash_attention": (
        "(Tensor query, Tensor key, Tensor value, Tensor sparse_indices, float scale_value, "
        "int key_quant_mode, int value_quant_mode, *, Tensor? key_dequant_scale=None, "
        f"Tensor? value_dequant_scale=None, {_LENGTHS}, {_ATTENTION}, int quant_scale_repo_mode=1, "
        "int tile_size=128, int rope_head_dim=64, int? key_dtype=None, int? value_dtype=None) -> Tensor"
    ),
    "npu_fused_infer_attention_score_v2": (
        "(Tensor query, Tensor key, Tensor value, *, Tensor? query_rope=None, Tensor? key_rope=None, "
        "Tensor? pse_shift=None, Tensor? atten_mask=None, SymInt[]? actual_seq_qlen=None, SymInt[]? "
        "actual_seq_kvlen=None, Tensor? block_table=None, Tensor? dequant_scale_query=None, Tensor? "
        "dequant_scale_key=None, Tensor? dequant_offset_key=None, Tensor? dequant_scale_value=None, Tensor?"
        " dequant_offset_value=None, Tensor? dequant_scale_key_rope=None, Tensor? quant_scale_out=None, "
        "Tensor? quant_offset_out=None, Tensor? quant_scale_p=None, Tensor? learnable_sink=None, int "
        "num_query_heads=1, int num_key_value_heads=0, float softmax_scale=1.0, int pre_tokens=2147483647, "
        'int next_tokens=2147483647, str input_layout="BSH", int sparse_mode=0, int block_size=0, int '
        "query_quant_mode=0, int key_quant_mode=0, int value_quant_mode=0, int inner_precise=0, bool "
        "return_softmax_lse=False, int? query_dtype=None, int? key_dtype=None, int? value_dtype=None, int? "
        "query_rope_dtype=None, int? key_rope_dtype=None, int? key_shared_prefix_dtype=None, int? "
        "value_shared_prefix_dtype=None, int? dequant_scale_query_dtype=None, int? "
        "dequant_scale_key_dtype=None, int? dequant_scale_value_dtype=None, int? "
        "dequant_scale_key_rope_dtype=None, int? out_dtype=None) -> (Tensor, Tensor)"
    ),
}
# Made up, so that two variants of one operator differ.
_TRITON_FACTORS = {"polar_simd": 1.2, "polar_simt": 2.0, "attention_tiles": 1.5, "indexer_scores": 1.5}
_KEPT_RESULTS = 8
_results = OrderedDict()
_library = torch.library.Library("npu", "DEF")


@on_the_board
def run_for(duration_us, name="custom_kernel"):
    """Launch a kernel that computes nothing. The real torch_npu has no such function."""
    submit([Task(name, duration_us=duration_us, is_triton=True)])


def _remembered(reference, arguments):
    """Return the reference's results as a list of host tensors, which the caller must not change."""
    key = reference, repr(sorted(mapped(content_of, arguments).items()))
    if key not in _results:
        _results[key] = tensors_in(reference(**mapped(on_host, arguments)))
        if len(_results) > _KEPT_RESULTS:
            _results.popitem(last=False)
    _results.move_to_end(key)
    return _results[key]


def _write(reference, arguments, outputs):
    for output, value in zip(outputs, _remembered(reference, arguments), strict=False):
        if output is not None:
            on_host(output).copy_(value.view(output.shape))


def _fused_attention(**arguments):
    """The rules and the placeholder are those of the wheel's manual, in `_op_plugin_docs.py`."""
    prefix_sums = arguments["actual_seq_qlen"]
    has_several_queries = any(stop - start > 1 for start, stop in pairwise([0, *prefix_sums]))
    mask = arguments["sparse_mode"], "atten_mask" in arguments
    if mask != ((3, True) if has_several_queries else (0, False)):
        raise RuntimeError("call aclnnFusedInferAttentionScoreV4 failed: wrong sparse_mode or atten_mask")
    return dense_attention(**arguments)[0], torch.zeros(1)


@on_the_board
def _vendor(name, *args, **kwargs):
    parameters = getattr(torch.ops.npu, name).default._schema.arguments
    arguments = {one.name: one.default_value for one in parameters}
    arguments |= dict(zip(arguments, args, strict=False)) | kwargs
    arguments = {name: value for name, value in arguments.items() if value is not None}
    reference = indexer if name.endswith("indexer") else attention
    if "fused" in name:
        name, reference = name.removesuffix("_v2"), _fused_attention
    outputs = [on_device(torch.zeros_like(value)) for value in _remembered(reference, arguments)]
    task = task_of(
        name, tensors_in(arguments), outputs, kind="MIX_AIC", **vendor_launch(name, arguments["query"])
    )
    submit([task], partial(_write, reference, arguments, outputs), outputs)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _polar(lengths, angles, pairs, sines=None, **_):
    if sines is None:
        _write(_plain_polar, {"lengths": lengths, "angles": angles}, [pairs])
    else:
        torch.stack([on_host(lengths) * on_host(part) for part in (angles, sines)], -1, out=on_host(pairs))


def _plain_polar(lengths, angles):
    return torch.view_as_real(torch.polar(lengths, angles))


def _trig(angles, cosines, sines, **_):
    torch.cos(on_host(angles), out=on_host(cosines))
    torch.sin(on_host(angles), out=on_host(sines))


def _launch(backend, index, step):
    # A step has pointers and strides. The reference needs the operator's arguments, which its launcher has.
    callers = {}
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        callers.setdefault(frame.f_code.co_name, frame)
    arguments = callers["tiled"].f_locals["arguments"] if "tiled" in callers else None
    _triton(step, arguments, callers["attend"].f_locals["outputs"] if "attend" in callers else None)


@on_the_board
def _triton(step, arguments, attention_outputs):
    name, given = step.kernel.rpartition(".")[2], step.arguments
    work, outputs = (lambda: None), []
    if name in ("polar_simd", "polar_simt"):
        work, outputs = partial(_polar, **given), [given["pairs"]]
    elif name == "polar_trig":
        work, outputs = partial(_trig, **given), [given["cosines"], given["sines"]]
    elif name.startswith("attention_"):
        # Partial results are float32. A step that writes some rows of the result writes them all here.
        if "out" in given and given["out"].dtype != torch.float32:
            reference = attention if "sparse_indices" in arguments else dense_attention
            reference = compressed_attention if "ori_kv" in arguments else reference
            work, outputs = partial(_write, reference, arguments, attention_outputs), attention_outputs
    elif name == "indexer_select":
        outputs = [given["indices"], given["values"]]
        work = partial(_write, indexer, arguments, outputs)
    elif name != "indexer_scores":
        raise NotImplementedError(f"the stand-in has no Triton kernel {name}")
    idle_factor = max(1.0, board.chip.cube_cores / step.programs) ** 0.25
    factor = _TRITON_FACTORS.get(name, 1.0) * idle_factor
    task = task_of(name, tensors_in(given), [], factor=factor, is_triton=True)
    submit([task], work, tensors_in(outputs))


def install():
    for name, schema in SCHEMAS.items():
        _library.define(name + schema)
        _library.impl(name, partial(_vendor, name), "PrivateUse1")
    sys.modules["triton.backends.ascend"] = ModuleType("triton.backends.ascend")
    target._launch = _launch
