"""Model loading, conversion and storage, and the network definitions."""
