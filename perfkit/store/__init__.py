"""Results on disk, and resuming from them."""
