"""What the indexer and attention share: a batch of requests, its layouts and its 8-bit formats."""
