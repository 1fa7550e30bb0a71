"""Runs the networks on crops and returns their distances."""
