"""Computes scores and verdicts from reconstruction distances."""
