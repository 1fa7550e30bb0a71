"""Counts the images that pass through the autoencoders."""

from collections import Counter

from hfi.models.networks import Network


def count_autoencoder_passes(monkeypatch):
    """Return a counter of images by `encoder` and `decoder`, which each network call updates."""
    counts, run_network = Counter(), Network.__call__

    def count_and_run(network, ops, *inputs):
        counts[network.role] += len(inputs[0])
        return run_network(network, ops, *inputs)

    monkeypatch.setattr(Network, "__call__", count_and_run)
    return counts
