"""Tensors of the device type "npu". Each one's storage points to a host storage, which it keeps as `host`."""

import math
import os
import zlib
from functools import cache

import torch
from torch import Tensor

from torch_npu.runtime_log import log_launch
from torch_npu.timeline import Task, board, on_the_board

aten = torch.ops.aten
# ops-math, conversion/tensor_move/op_api/tensor_move.cpp
LARGEST_COPY_TASK_BYTES = 400_000
# Filling this much waits until the values are needed, so a buffer that is only summed takes no memory.
_LAZY_FILL_BYTES = 2**26
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "mv", "addmv")
# The host must wait for the result of these, or for its size.
_SYNCHRONISING = ("_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2")
_libraries = []


def is_on_board(value):
    return isinstance(value, Tensor) and value.device.type == "npu"


def mapped(function, value):
    if isinstance(value, list | tuple):
        return type(value)([mapped(function, item) for item in value])
    if isinstance(value, dict):
        return {name: mapped(function, item) for name, item in value.items()}
    return function(value)


def tensors_in(value):
    found = []
    mapped(lambda item: isinstance(item, Tensor) and found.append(item), value)
    return found


def on_host(value):
    """Return a host tensor with the same memory."""
    if isinstance(value, torch.device) and value.type == "npu":
        return torch.device("cpu")
    if not is_on_board(value):
        return value
    storage = value.untyped_storage()
    if storage.lazy_fill is not None:
        dtype, number = storage.lazy_fill
        storage.lazy_fill = None
        torch.empty(0, dtype=dtype).set_(storage.host).fill_(number)
    host = torch.empty(0, dtype=value.dtype)
    host.set_(storage.host, value.storage_offset(), value.shape, value.stride())
    torch._C._set_conj(host, value.is_conj())
    torch._C._set_neg(host, value.is_neg())
    return host


def on_device(host, into=None):
    """Return a device tensor that takes over a host tensor's memory."""
    if not isinstance(host, Tensor):
        return host
    memory = host.untyped_storage()
    # torch's Python devices have the index 0 only.
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device("npu:0"), memory.nbytes()
    )
    storage.host, storage.lazy_fill, storage.digest = memory, None, None
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype) if into is None else into
    place = storage, host.storage_offset(), host.shape, host.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, *place)
    if board.graph is not None:
        board.graph.new_tensors.append(tensor)
    return tensor


def content_of(value):
    """Return something that is equal for equal arguments."""
    if not is_on_board(value):
        return value
    storage = value.untyped_storage()
    if storage.digest is None:
        on_host(value)
        storage.digest = zlib.crc32(torch.empty(0, dtype=torch.uint8).set_(storage.host).numpy())
    return storage.digest, value.dtype, value.storage_offset(), tuple(value.shape), value.stride()


def task_of(name, inputs, outputs, **more):
    memory = {tensor.untyped_storage().data_ptr(): tensor.nbytes for tensor in (*inputs, *outputs)}
    described = [tuple((tuple(one.shape), one.dtype) for one in tensors) for tensors in (inputs, outputs)]
    return Task(name, inputs=described[0], outputs=described[1], memory=tuple(memory.items()), **more)


def submit(tasks, work=lambda: None, written=(), is_done=False):
    """Launch tasks whose effect is `work`, or add them to the graph that is being captured."""

    def write():
        work()
        for tensor in written:
            tensor.untyped_storage().digest = None

    if board.graph is not None:
        board.graph.steps.append((tasks, write))
        return
    if not is_done:
        write()
    for task in tasks:
        board.launch(task)


@cache
def _written_arguments(operator):
    arguments = enumerate(operator._schema.arguments)
    return [(index, one.name) for index, one in arguments if one.alias_info and one.alias_info.is_write]


@on_the_board
def _run(operator, *args, **kwargs):
    name = operator.overloadpacket.__name__
    if operator.is_view or name == "set_":
        return operator.redispatch(_CPU, *args, **kwargs)
    written = tensors_in(
        [args[at] if at < len(args) else kwargs[key] for at, key in _written_arguments(operator)]
    )
    inputs = tensors_in([args, [value for key, value in kwargs.items() if key != "out"]])
    if name not in ("index", "_index_put_impl_") and any(
        one.is_cpu and one.dim() for one in inputs + written
    ):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found npu:0 and cpu")
    inputs = list(filter(is_on_board, inputs))
    has_mask = name == "index" and any(one.dtype == torch.bool for one in inputs[1:])
    if is_synchronising := name in _SYNCHRONISING or has_mask:
        board.wait_for_stream()
    if name == "_local_scalar_dense":
        value = on_host(args[0]).item()
        board.launch(task_of("copy", inputs, [], kind="PCIE_DMA_SQE"))
        board.wait_for_stream()
        return value
    result, work = _computed(operator, name, args, kwargs, written)
    outputs = written or tensors_in(result)
    more = vendor_launch(name, outputs[0]) if name == "polar" else {}
    if name in _PRODUCTS:
        more = {"kind": "AI_CORE", "flops": 2 * outputs[0].numel() * inputs[-2].shape[-1]}
    tasks = (
        [task_of(name.strip("_"), inputs, outputs, **more)]
        if any(map(Tensor.numel, inputs + outputs))
        else []
    )
    if name.endswith("_") and (copy := board.settings.copy_after_in_place):
        tasks.append(
            task_of("tensor_move", outputs, outputs, kind="SDMA_SQE" if copy == "task" else "AI_VECTOR_CORE")
        )
    submit(tasks, work, outputs, is_done=True)
    if is_synchronising:
        board.wait_for_stream()
    return result


def _computed(operator, name, args, kwargs, written):
    """Compute an operator on the host. Returns its result, and a function that computes it again in place."""

    def call():
        return operator(*mapped(on_host, args), **mapped(on_host, kwargs))

    if (
        board.graph is None
        and name == "fill_"
        and not isinstance(args[1], Tensor)
        and _is_large_buffer(args[0])
    ):
        storage = args[0].untyped_storage()
        storage.lazy_fill, storage.digest = (args[0].dtype, args[1]), None
        return args[0], call
    if name == "sum" and _is_large_buffer(args[0]) and not (args[1:] and args[1]):
        dtype, number = args[0].untyped_storage().lazy_fill or (None, 0)
        if dtype == args[0].dtype and board.graph is None and not written:
            return on_device(torch.tensor(number * args[0].numel(), dtype=dtype)), call
    if not written:
        result = mapped(on_device, call())

        def again():
            for old, new in zip(tensors_in(result), tensors_in(call()), strict=True):
                on_host(old).copy_(new)

        return result, again
    if board.graph is not None:
        board.graph.remember(written)
    hosts = {id(tensor): on_host(tensor) for tensor in written}
    host_args, host_kwargs = mapped(
        lambda one: hosts[id(one)] if id(one) in hosts else on_host(one), (args, kwargs)
    )
    operator(*host_args, **host_kwargs)
    for tensor in written:
        tensor.untyped_storage().digest = None
        # An `out` argument may have been resized.
        if (host := hosts[id(tensor)]).shape != tensor.shape:
            on_device(host, into=tensor)
    returns = len(operator._schema.returns)
    return (None if returns == 0 else written[0] if returns == 1 else tuple(written)), call


def _is_large_buffer(tensor):
    return _LAZY_FILL_BYTES <= tensor.nbytes == tensor.untyped_storage().nbytes() and tensor.is_contiguous()


def vendor_launch(name, first_tensor):
    """Return the `blocks` and `factor` of a vendor's operator. The tensor is its query, or polar's output."""
    log_launch(name.removeprefix("npu_"))
    cube, vector = board.cores_of(None if name in board.settings.ignoring_limits else board.stream).values()
    if name == "polar":
        blocks, share = min(first_tensor.numel(), vector), vector / board.chip.vector_cores
    else:
        blocks = math.ceil(vector / (vector // cube)) if name.endswith("indexer") else cube
        if blocks > cube:
            raise RuntimeError(f"{name} launched {blocks} blocks on a workspace for {cube}")
        share = blocks / board.chip.cube_cores
    return {"blocks": blocks, "factor": package_factor() / math.sqrt(share)}


def package_factor():
    first = os.environ.get("ASCEND_CUSTOM_OPP_PATH", "").split(":")[0]
    return board.settings.package_factors.get(first, 1.0)


@on_the_board
def _copy(target, source, non_blocking=False):
    def work():
        on_host(target).copy_(on_host(source))

    on_board = list(filter(is_on_board, [source, target]))
    written = list(filter(is_on_board, [target]))
    if len(on_board) == 1:
        board.refuse_in_graph("a copy between host and device")
        submit([task_of("copy", on_board, [], kind="PCIE_DMA_SQE")], work, written)
        if not non_blocking:
            board.wait_for_stream()
    elif target.numel():
        is_plain = source.is_contiguous() and target.is_contiguous() and source.shape == target.shape
        is_task = is_plain and source.dtype == target.dtype and target.nbytes <= LARGEST_COPY_TASK_BYTES
        name = "copy" if is_task else "tensor_move" if source.dtype == target.dtype else "cast"
        if board.graph is not None:
            # Later operators of the graph may need these values to find their shapes.
            board.graph.remember(written)
            work()
        submit(
            [task_of(name, [source], written, kind="SDMA_SQE" if is_task else "AI_VECTOR_CORE")],
            work,
            written,
        )
    return target


@on_the_board
def _empty(size, dtype=None, memory_format=None, **_):
    return on_device(torch.empty(size, dtype=dtype, memory_format=memory_format))


@on_the_board
def _empty_strided(size, stride, dtype=None, **_):
    return on_device(torch.empty_strided(size, stride, dtype=dtype))


@on_the_board
def _resize(tensor, size, memory_format=None):
    return on_device(on_host(tensor).resize_(size, memory_format=memory_format), into=tensor)


def install():
    everything, operators = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(_run, "PrivateUse1")
    special = {"empty.memory_format": _empty, "empty_strided": _empty_strided, "resize_": _resize}
    for name, function in special.items():
        operators.impl(name, function, "PrivateUse1")
    operators.impl("_copy_from", lambda source, target, *rest: _copy(target, source, *rest), "PrivateUse1")
    # torch would split these into several operators, and an NPU has one kernel for each.
    for operator in (
        aten.neg_.default,
        aten.sinh_.default,
        aten.cosh_.default,
        aten.sum.default,
        aten.polar.default,
    ):
        operators.impl(
            operator, lambda *args, _is=operator, **kwargs: _run(_is, *args, **kwargs), "PrivateUse1"
        )
    _libraries.extend([everything, operators])
