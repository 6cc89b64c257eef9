"""Search on a torch device. Importing any module of this package imports torch."""
