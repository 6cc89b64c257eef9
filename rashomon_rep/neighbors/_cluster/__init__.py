"""Internals of DaskBackend: shards, their assignment to workers, and the merged search."""
