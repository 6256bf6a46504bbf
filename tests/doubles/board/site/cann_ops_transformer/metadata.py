"""The metadata is a digest of what it was made for, so that a call can tell when it does not match."""

import zlib

import torch
from torch_npu.tensors import mapped, on_device, on_host, submit, task_of, tensors_in, vendor_launch
from torch_npu.timeline import on_the_board


def digest_of(arguments, cores, lengths, settings):
    values = [None if arguments.get(name) is None else arguments[name].tolist() for name in lengths]
    return zlib.crc32(repr([cores, values, [arguments[name] for name in settings]]).encode()) >> 1


@on_the_board
def launch_metadata(name, arguments, digest):
    value = digest(mapped(on_host, arguments), vendor_launch(name, None)["blocks"])
    metadata = on_device(torch.full((1024,), value, dtype=torch.int32))
    submit([task_of(name, tensors_in(arguments), [metadata])])
    return metadata
