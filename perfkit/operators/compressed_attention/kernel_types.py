"""The types of DeepSeek-V4's kernels in a profile. This file must not import torch."""

_EIGHT_BIT = "it has DeepSeek-V4's 8-bit cache, which is out of perfkit's scope"
OUT_OF_SCOPE = {
    "KvQuantSparseAttnSharedkv": _EIGHT_BIT,
    "MixedQuantSparseFlashMla": _EIGHT_BIT,
    "Compressor": "it is DeepSeek-V4's compressor, which is out of perfkit's scope",
}
KERNEL_TYPES = ("SparseFlashMla", "SparseAttnSharedkv", *OUT_OF_SCOPE)
