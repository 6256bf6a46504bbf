"""SparseFlashAttention and its quantised form: absorbed MLA over the selected keys only."""
