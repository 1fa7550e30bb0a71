import re
from pathlib import Path

import pytest

from hfi.models.registry import NAMED_ENSEMBLES, REGISTRY, resolve_sources


def test_resolve_sources_handles_names_ensembles_and_hub_ids():
    assert [s.label for s in resolve_sources(["sd2", "paper"])] == [
        "sd2",
        "sd1",
        "kandinsky",
        "minisd",
    ]
    (source,) = resolve_sources("someone/vae@v2")
    assert (source.location, source.revision) == ("someone/vae", "v2")
    for invalid in ("sd9", "", [], "models/missing.safetensors"):
        with pytest.raises(ValueError, match="autoencoder"):
            resolve_sources(invalid)


def test_all_and_modern_partition_the_ungated_autoencoders():
    assert " ".join(NAMED_ENSEMBLES["all"]) == "sd1 sd2 kandinsky minisd sdxl flux flux2"
    ungated_sources = tuple(source for source in REGISTRY.values() if not source.is_gated)
    assert resolve_sources("all") + resolve_sources("modern") == ungated_sources


def test_every_source_is_pinned_and_documented():
    documentation = (Path(__file__).parents[2] / "docs/autoencoders.md").read_text()
    for name, source in REGISTRY.items():
        assert re.fullmatch("[0-9a-f]{40}", source.revision)
        assert f"| `{name}` | `{source.location}` |" in documentation
        assert all(shorter <= longer for shorter, longer in source.generated_sizes)
