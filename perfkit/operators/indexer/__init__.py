"""LightningIndexer and its quantised form."""
