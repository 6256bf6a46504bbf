"""The process in which `Board.run` calls functions."""

import os
import pickle
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

import cloudpickle

from perfkit import devices
from perfkit.core.registry import CASE_TYPES, KERNELS, load_built_ins
from perfkit.kernels.triton import target
from torch_npu.timeline import board


def serve(descriptor):
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    load_built_ins()
    kernels, case_types, folder = list(KERNELS), dict(CASE_TYPES), os.getcwd()  # noqa: PTH109
    with suppress(EOFError):
        while request := connection.recv_bytes():
            # The chip may have changed, which a real process never sees.
            devices._device.cache_clear()
            target._device_target.cache_clear()
            board.open()
            reply = _answer(request)
            sys.stdout.flush()
            connection.send_bytes(reply)
            KERNELS[:] = kernels
            CASE_TYPES.clear()
            CASE_TYPES.update(case_types)
            os.chdir(folder)


def _answer(request):
    try:
        function, args, kwargs = pickle.loads(request)
        return cloudpickle.dumps((function(*args, **kwargs), None, ""))
    except BaseException as error:
        trace = traceback.format_exc()
        try:
            return cloudpickle.dumps((None, pickle.loads(cloudpickle.dumps(error)), trace))
        except Exception:
            return cloudpickle.dumps((None, RuntimeError(repr(error)), trace))
