"""The embedding cache: its keys, its files, and the migration from format 2."""
