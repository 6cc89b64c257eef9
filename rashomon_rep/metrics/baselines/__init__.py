"""Baseline confidence scores, which ``rashomon_rep.metrics`` exports."""
