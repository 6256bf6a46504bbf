"""What the `triton_kernel.py` files of all operators share.

Those files hold device code that stock Triton and triton-ascend 3.2 both accept. They import only Triton,
this module and each other, so the compile check can load them without torch. Each kernel runs one program for
each core, which loops over its share of the work.

Scalars are annotated `tl.tensor`. Stock Triton takes `int` to mean int32, and wraps a larger value silently.
"""

# Triton compiles anew for an integer that is 1 or a multiple of 16. These gain nothing from that, and
# triton-ascend 3.2.0 crashes on the search for a row's request once `requests` folds to 1.
COUNTS = (
    *("requests", "padded_q_len", "padded_kv_len", "table_width", "rows", "first_row", "stop_row", "splits"),
    *("tiles", "per_core", "spare"),
)
