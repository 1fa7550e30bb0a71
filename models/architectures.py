"""The diffusers configurations of the registry's autoencoders, without their default values.

They build seeded weights and identify single files. A download uses its own config.json.
"""

from typing import Any

Architecture = dict[str, Any]

SD: Architecture = {
    "_class_name": "AutoencoderKL",
    "block_out_channels": [128, 256, 512, 512],
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "layers_per_block": 2,
    "latent_channels": 4,
}
FLUX = SD | {
    "latent_channels": 16,
    "use_quant_conv": False,
    "use_post_quant_conv": False,
}
FLUX2 = SD | {"_class_name": "AutoencoderKLFlux2", "latent_channels": 32}
MOVQ = SD | {
    "_class_name": "VQModel",
    "block_out_channels": [128, 256, 256, 512],
    "down_block_types": ["DownEncoderBlock2D"] * 3 + ["AttnDownEncoderBlock2D"],
    "up_block_types": ["AttnUpDecoderBlock2D"] + ["UpDecoderBlock2D"] * 3,
    "norm_type": "spatial",
    "num_vq_embeddings": 16384,
    "vq_embed_dim": 4,
}

QWEN_IMAGE: Architecture = {"_class_name": "AutoencoderKLQwenImage"}
QWEN_IMAGE_21: Architecture = {"_class_name": "AutoencoderKLQwenImage21"}
WAN: Architecture = {"_class_name": "AutoencoderKLWan"}
WAN_22 = WAN | {
    "base_dim": 160,
    "decoder_base_dim": 256,
    "z_dim": 48,
    "is_residual": True,
    "patch_size": 2,
    "in_channels": 12,  # the RGB values of a 2x2 patch
    "out_channels": 12,
    "scale_factor_spatial": 16,
}
SANA: Architecture = {
    "_class_name": "AutoencoderDC",
    "encoder_block_types": ["ResBlock"] * 3 + ["EfficientViTBlock"] * 3,
    "decoder_block_types": ["ResBlock"] * 3 + ["EfficientViTBlock"] * 3,
    "downsample_block_type": "Conv",
    "upsample_block_type": "interpolate",
}
TAESD: Architecture = {"_class_name": "AutoencoderTiny"}
TAESD3 = TAESD | {"latent_channels": 16}
