"""What a launch's options mean to triton-ascend's front end and to `bishengir-compile`."""

from typing import Any, NamedTuple

from perfkit.chips import Chip, Family
from perfkit.errors import Unavailable

# As in triton-ascend's backend/compiler.py.
SIMD_FLAGS = {
    "multibuffer": "enable-auto-multi-buffer",
    "enable_auto_bind_sub_block": "enable-auto-bind-sub-block",
    "enable_hivm_auto_cv_balance": "enable-hivm-auto-cv-balance",
    "sync_solver": "enable-hivm-graph-sync-solver",
    "unit_flag": "enable-hivm-unit-flag-sync",
    "inject_barrier_all": "enable-hivm-inject-barrier-all-sync",
    "inject_block_all": "enable-hivm-inject-block-all-sync",
    "limit_auto_multi_buffer_only_for_local_buffer": "limit-auto-multi-buffer-only-for-local-buffer",
    "limit_auto_multi_buffer_of_local_buffer": "limit-auto-multi-buffer-of-local-buffer",
    "set_workspace_multibuffer": "set-workspace-multibuffer",
    "tile_mix_vector_loop": "tile-mix-vector-loop",
    "tile_mix_cube_loop": "tile-mix-cube-loop",
    "disable_auto_inject_block_sync": "disable-auto-inject-block-sync",
}
SIMT_FLAGS = {
    "num_warps": "num-warps",
    "warp_size": "threads-per-warp",
    "shared_mem_dynamic_size": "shared-mem-dynamic-size",
}
FRONT_END = (
    *("compile_mode", "force_simt_only", "force_simt_template", "compile_on_910_95", "enable_linearize"),
    *("enable_select_analysis", "enable_nd2nz_on_vector", "debug", "sanitize_overflow"),
)
# triton-ascend 3.2.0 accepts these, and does nothing with them.
WITHOUT_EFFECT = (
    *("num_stages", "num_ctas", "enable_fp_fusion", "stream", "num_buffers_warp_spec"),
    *("num_consumer_groups", "reg_dec_producer", "reg_inc_consumer"),
)
KNOWN_OPTIONS = (*SIMD_FLAGS, *SIMT_FLAGS, *FRONT_END, *WITHOUT_EFFECT)
MODES = ("simd", "simt_only", "unstructured_in_simt")
# The local memory is what later triton-ascend releases give a SIMT kernel.
SIMT_DEFAULTS = {"num_warps": 4, "warp_size": 32, "shared_mem_dynamic_size": 122880}
# This is the last IR that has structured loops and the sizes of copies on every chip.
_PRINT_IR = (
    "--mlir-print-ir-before=convert-hivm-to-std",
    "--mlir-print-debuginfo",
    "--mlir-print-local-scope",
)


class Options(NamedTuple):
    front_end: dict[str, Any]
    flags: list[str]
    ignored: tuple[str, ...]
    """The options that were given, and have no effect in this mode."""
    is_simt: bool


def translated(op: str, given: dict[str, Any], chip: Chip) -> Options:
    """Sort a launch's options by who reads them. Raises `Unavailable` for one that the compiler lacks."""
    given = {name: value for name, value in given.items() if value is not None}
    for name, value in given.items():
        if name not in KNOWN_OPTIONS or (name == "compile_mode" and value not in MODES):
            reason = "triton-ascend 3.2.0 does not have this launch option, so the kernel was not checked"
            raise Unavailable(op, name, value, reason)
    # These are the defaults of the releases that support each chip. 3.2.0 does not support the 950.
    is_950 = chip.family == Family.ASCEND_950
    defaults = {
        "compile_on_910_95": is_950,
        "enable_select_analysis": is_950,
        "enable_auto_bind_sub_block": True,
        "multibuffer": not is_950,
    }
    options = defaults | SIMT_DEFAULTS | given
    if is_950 and given.get("num_stages") == 1:
        # The releases that support the 950 do this.
        options["multibuffer"] = False
    is_simt = bool(options.get("force_simt_only")) or options.get("compile_mode") == "simt_only"
    if is_simt:
        flag_names = SIMT_FLAGS
        flags = ["--enable-hivm-compile=false", "--enable-triton-ir-compile", "--pure-simt"]
    else:
        flag_names = SIMD_FLAGS
        flags = ["--enable-hfusion-compile=true", "--enable-triton-kernel-compile=true", *_PRINT_IR]
        # Without this, the compiler drops multi-buffering to make a tile fit, and so passes another tiling.
        flags.append("--enable-tuning-mode")
        if is_950:
            flags += ["--disable-ffts", "--enable-print-memory-allocated-size"]
    flags += [f"--{flag}={options[name]}" for name, flag in flag_names.items() if name in options]
    # An option that asks for what happens anyway is not reported.
    implied = SIMT_DEFAULTS | {"num_ctas": 1}
    if not is_simt:
        implied["num_stages"] = 2 if options["multibuffer"] else 1
    ignored = tuple(
        name
        for name, value in given.items()
        if name not in (*flag_names, *FRONT_END) and value != implied.get(name, 0)
    )
    return Options({name: options[name] for name in FRONT_END if name in options}, flags, ignored, is_simt)
