"""LightningIndexer and its quantised form: score every visible key, and keep the best positions."""
