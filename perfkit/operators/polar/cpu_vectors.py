"""Memory operations that Numba lacks. None of them checks bounds."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from perfkit.kernels.cpu.emit import emit_splat

WIDTH = 8
"""The elements that `fill_vector` and `copy_vector` write."""


def vector_pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any, lanes: int) -> Any:
    """Emit the address of `array[index : index + lanes]`."""
    first = builder.gep(context.make_array(array_type)(context, builder, array).data, [index])
    return builder.bitcast(first, ir.VectorType(context.get_data_type(array_type.dtype), lanes).as_pointer())


@intrinsic
def fill_vector(context: Any, target: Any, index: Any, value: Any) -> Any:
    """Set `target[index : index + WIDTH] = value`."""

    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> None:
        pointer = vector_pointer(context, builder, target, operands[0], operands[1], WIDTH)
        builder.store(emit_splat(builder, operands[2], WIDTH), pointer, align=4)

    return types.void(target, types.int64, target.dtype), emit


@intrinsic
def copy_vector(context: Any, target: Any, index: Any, source: Any, origin: Any) -> Any:
    """Set `target[index : index + WIDTH] = source[origin : origin + WIDTH]`."""

    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> None:
        values = builder.load(
            vector_pointer(context, builder, source, operands[2], operands[3], WIDTH), align=4
        )
        builder.store(
            values, vector_pointer(context, builder, target, operands[0], operands[1], WIDTH), align=4
        )

    return types.void(target, types.int64, source, types.int64), emit


@intrinsic
def borrowed(context: Any, array: Any) -> Any:
    """Return a view with no reference count. Changing a count waits for stores that bypass the cache."""

    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        view = context.make_array(array)(context, builder, operands[0])
        view.meminfo = view.meminfo.type(None)
        return view._getvalue()

    return array(array), emit


@intrinsic
def keep_alive(context: Any, arrays: Any) -> Any:
    """Keep borrowed arrays until here. Numba frees an array after its last use."""
    return types.void(arrays), lambda *_: None


@intrinsic
def finish_stores(context: Any) -> Any:
    """Make this core's stores visible to the others, also those that bypass the cache."""

    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), emit
