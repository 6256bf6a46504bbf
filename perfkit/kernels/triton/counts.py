"""What the `triton_kernel.py` files of all operators share.

Those files hold device code that stock Triton and triton-ascend 3.2 both accept. They import only Triton,
this module and each other, so the compile check can load them without torch. Each kernel runs one program for
each core, which loops over its share of the work.

Scalars are annotated `tl.tensor`. Stock Triton reads `int` as int32, and a larger value overflows silently.
"""

# Triton compiles a special version for an integer that is 1 or a multiple of 16. These arguments gain nothing
# from that, and triton-ascend 3.2.0 crashes on `request_of` when `requests` becomes the constant 1.
COUNTS = (
    *("requests", "padded_q_len", "padded_kv_len", "table_width", "rows", "first_row", "stop_row", "splits"),
    *("tiles", "per_core", "spare", "level", "head_count", "first_key", "max_keys"),
    *("window_left", "window_right"),
)
