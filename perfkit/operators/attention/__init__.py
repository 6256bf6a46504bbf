"""SparseFlashAttention and its quantised form."""
