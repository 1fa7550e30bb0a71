"""Narrow versions of the traced architectures, with all of their blocks."""

from hfi.models.registry import REGISTRY

_OVERRIDES = {
    "qwen": {"base_dim": 4},
    "qwen21": {"base_dim": 4, "decoder_base_dim": 6, "z_dim": 8},
    "wan": {"base_dim": 4},
    "wan22": {"base_dim": 4, "decoder_base_dim": 6, "z_dim": 8},
    "sana": {
        "latent_channels": 8,
        "attention_head_dim": 4,
        **{f"{half}coder_block_out_channels": [4, 8, 8, 8, 16, 16] for half in ("en", "de")},
        **{f"{half}coder_layers_per_block": [1] * 6 for half in ("en", "de")},
    },
    "taesd": {f"{half}coder_block_out_channels": [8] * 4 for half in ("en", "de")},
}
NARROW_ARCHITECTURES = {
    name: REGISTRY[name].architecture | overrides for name, overrides in _OVERRIDES.items()
}
