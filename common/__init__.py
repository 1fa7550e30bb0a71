"""Utilities for every layer. No module here imports torch at import time."""
