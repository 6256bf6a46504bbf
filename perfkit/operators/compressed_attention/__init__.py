"""DeepSeek-V4's attention, SparseFlashMla: a window of recent tokens, and compressed keys."""
