"""`torch.npu`, with the signatures of the wheel's npu/ folder."""

import itertools
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from torch_npu.tensors import on_host
from torch_npu.timeline import DEFAULT_STREAM, Task, board, on_the_board

_stream_numbers = itertools.count(100)


def is_available():
    return True


def is_initialized():
    return True


def _is_in_bad_fork():
    return False


def manual_seed_all(seed):
    pass


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def device_count():
    return 1


def current_device():
    return 0


def get_device_name(device_name=None):
    return board.chip.name


def get_device_properties(device_name=None):
    chip = board.chip
    return SimpleNamespace(
        name=chip.name,
        total_memory=board.settings.free_bytes,
        cube_core_num=chip.cube_cores,
        vector_core_num=chip.vector_cores,
        L2_cache_size=chip.l2_bytes,
    )


def mem_get_info(device=None):
    return board.settings.free_bytes, board.settings.free_bytes


def empty_cache():
    pass


@on_the_board
def synchronize(device=None):
    board.wait_until(max(board.free_at_us.values(), default=0.0))


@contextmanager
def device(device):
    yield


def get_stream_limit(stream):
    return board.cores_of(stream.stream_id)


def set_stream_limit(stream, cube_num=-1, vector_num=-1):
    for name, count in {"cube_core_num": cube_num, "vector_core_num": vector_num}.items():
        if count > board.cores_of(None)[name]:
            raise RuntimeError(f"EE1003: {name} {count} is more than the chip has")
        if count != -1:
            board.stream_limits.setdefault(stream.stream_id, {})[name] = count


def reset_stream_limit(stream):
    board.stream_limits.pop(stream.stream_id, None)


class Stream:
    def __init__(self, device=None, priority=0, **kwargs):
        self.stream_id = kwargs.get("stream_id") or next(_stream_numbers)

    def __eq__(self, other):
        return isinstance(other, Stream) and self.stream_id == other.stream_id

    def __hash__(self):
        return self.stream_id

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def query(self):
        return board.free_at_us.get(self.stream_id, 0.0) <= board.host_us

    @on_the_board
    def synchronize(self):
        board.wait_until(board.free_at_us.get(self.stream_id, 0.0))


def current_stream(device=None):
    return Stream(stream_id=board.stream)


def default_stream(device=None):
    return Stream(stream_id=DEFAULT_STREAM)


def set_stream(stream):
    board.stream = stream.stream_id


@contextmanager
def stream(stream):
    before = current_stream()
    set_stream(stream or before)
    try:
        yield
    finally:
        set_stream(before)


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self._has_timing, self._time_us = enable_timing, None

    @on_the_board
    def record(self, stream=None):
        if board.graph is not None:
            return
        if self._time_us is None:
            # The event is created at its first record.
            board.spend(board.settings.launch_us)
        self._time_us = board.launch(Task("event", "EVENT_RECORD"), (stream or current_stream()).stream_id)

    def wait(self, stream=None):
        number = (stream or current_stream()).stream_id
        board.free_at_us[number] = max(board.free_at_us.get(number, 0.0), self._time_us or 0.0)

    @on_the_board
    def query(self):
        # Time must pass, or a loop that polls would never end.
        board.spend(1.0)
        return self._time_us is None or self._time_us <= board.host_us

    def elapsed_time(self, end_event):
        for event in (self, end_event):
            if not event._has_timing or event._time_us is None:
                raise RuntimeError("Both events must be recorded, with enable_timing=True")
            if event._time_us > board.host_us:
                raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return (end_event._time_us - self._time_us) / 1e3

    @on_the_board
    def synchronize(self):
        board.wait_until(self._time_us or 0.0)


class NPUGraph:
    """A capture computes, to find shapes. It then undoes its writes, since a real capture runs nothing."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.steps, self.new_tensors, self._originals = [], [], {}

    def remember(self, tensors):
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if storage not in self._originals:
                self._originals[storage] = on_host(tensor).untyped_storage().clone()

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if board.stream == DEFAULT_STREAM:
            raise RuntimeError("NPU graphs must be captured on a non-default stream.")
        board.graph = self

    @on_the_board
    def capture_end(self):
        board.graph = None
        for storage, original in self._originals.items():
            if original.nbytes():
                storage.host.copy_(original)
            storage.digest = None
        for tensor in self.new_tensors:
            tensor.untyped_storage().host.fill_(0)
            tensor.untyped_storage().digest = None
        self._originals = {}

    @on_the_board
    def replay(self):
        board.spend(board.settings.launch_us)
        for tasks, work in self.steps:
            work()
            for task in tasks:
                board.queue(task)


class graph:
    def __init__(
        self, npu_graph, pool=None, stream=None, auto_dispatch_capture=False, capture_error_mode="global"
    ):
        self._graph, self._stream = npu_graph, stream or Stream()

    def __enter__(self):
        synchronize()
        self._before = current_stream()
        set_stream(self._stream)
        self._graph.capture_begin()

    def __exit__(self, exc_type, exc_value, traceback):
        self._graph.capture_end()
        set_stream(self._before)


def is_current_stream_capturing():
    return board.graph is not None
