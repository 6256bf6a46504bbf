"""Dense MLA: FusedInferAttentionScore over all visible keys. It runs on sparse attention's code."""
