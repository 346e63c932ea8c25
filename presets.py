"""Encoder sizes for each preset. Each stage keeps its own training lengths."""

from dataclasses import replace
from typing import Any

import models

SIZES: dict[str, dict[str, dict[str, Any]]] = {
    "small": {
        "transformer": {"width": 128, "depth": 4, "heads": 4, "stride": 32, "embed_width": 32},
        "dgcnn": {"points": 256, "width": 32, "neighbours": 10},
        "pointnet": {"points": 256, "width": 32},
        "pointnet2": {"points": 512, "width": 32, "neighbours": 8, "stride": 4},
        "point_transformer": {"points": 256, "width": 16, "neighbours": 8},
        "hierarchical": {"width": 32, "depth": 1, "heads": 2, "points": 1024, "stride": 8, "embed_width": 16},
    },
    "demo": {
        "transformer": {"points": 128, "width": 48, "depth": 2, "heads": 2, "neighbours": 16, "stride": 8},
        "dgcnn": {"points": 64, "width": 8, "neighbours": 6},
        "pointnet": {"points": 64, "width": 8},
        "pointnet2": {"points": 128, "width": 8, "neighbours": 4, "stride": 4},
        "point_transformer": {"points": 128, "width": 8, "neighbours": 4},
        "hierarchical": {"points": 128, "width": 16, "depth": 1, "heads": 2, "neighbours": 8, "stride": 2},
    },
}
UNUSED = {  # sizes that an encoder never reads
    "dgcnn": ("depth", "heads", "stride"),
    "pointnet": ("depth", "heads", "stride", "neighbours"),
    "pointnet2": ("depth", "heads"),
    "point_transformer": ("depth", "heads", "stride"),
}


def encoder(preset: str, name: str | None, method: str) -> models.EncoderConfig:
    """Point-RAE's Transformer differs from Point-DAE's in its class token and its pooling."""
    config = models.PAPER_ENCODERS[name or "transformer"]
    if preset != "paper":
        config = replace(config, **{"embed_width": 8, "init": "torch", **SIZES[preset][config.encoder]})
    if method == "rae" and config.encoder == "transformer":
        config = replace(config, class_token=True, pooling="concat")
    return config
