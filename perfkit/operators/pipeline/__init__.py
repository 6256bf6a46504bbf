"""The indexer followed by sparse attention."""
