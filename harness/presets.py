"""Every number that is not the papers', whose own stand at the top of each stage.

A line applies to the runs that all the words of its key describe, and later lines win. The words are a stage, a
method or recipe, an encoder, `patches` or `whole cloud`, its stride, `pre-trained` or `scratch`, and in classification
the protocol, `shapes` or `scans`, and the paper's augmentation and read-out. A `small set` is a user's own.
"""

from __future__ import annotations

from dataclasses import replace

import models
from fps_knn import InputError
from harness import recipes
from models import Fields

Preset = dict[recipes.Key, Fields]

# fmt: off
# Epochs are few steps on a small set, whose objects may stand at any heading. Tuned on validation splits.
SMALL_SETS: Preset = {
    ("small set", "dvae|pretrain"):  dict(min_steps=400),
    ("small set", "pretrain", "dae", "dgcnn"): dict(pose="heading"),  # so that the clean pose can be told
    ("small set", "finetune"):       dict(min_steps=1000, augment="rotate_y+zoom+nudge"),
    ("small set", "fewshot"):        dict(min_steps=40, augment="rotate_y"),
    ("small set", "robustness|saliency|segment"): dict(min_steps=1000),
}

FAST: Preset = {  # the papers' models, losses and data
    ("dvae|pretrain|finetune|fewshot|robustness|saliency|segment|detect",): dict(optimizer="muon"),
    ("dvae",):                                         dict(epochs=50),
    ("pretrain",):                                     dict(epochs=100),
    ("pretrain", "dae", "dgcnn|dgcnn_seg|pointnet_seg"): dict(epochs=200),
    ("pretrain", "dae", "transformer"):                dict(init="torch"),  # the paper's N(0, 0.02²) starts far lower
    ("finetune|robustness|saliency",):                 dict(epochs=60, evaluate_every=5),
    ("fewshot",):                                      dict(epochs=40, evaluate_every=10),
    ("segment",):                                      dict(epochs=100, evaluate_every=5),
    ("detect",):                                       dict(epochs=360),
}

SMALL: Preset = {
    ("encoder",):                     dict(embed_width=8, init="torch"),
    ("encoder", "transformer"):       dict(points=256, width=128, depth=4, heads=4, neighbours=16, stride=8,
                                           embed_width=32),
    ("encoder", "dgcnn"):             dict(points=256, width=32, neighbours=10),
    ("encoder", "pointnet"):          dict(points=256, width=32),
    ("encoder", "pointnet2"):         dict(points=512, width=32, neighbours=8, stride=4, init="position"),
    ("encoder", "point_transformer"): dict(points=256, width=16, neighbours=8, coarsest=16, pooling="max"),
    ("encoder", "hierarchical"):      dict(points=1024, width=32, depth=1, heads=2, stride=8, embed_width=16,
                                           init="position"),
    ("encoder", "pointnet_seg"):      dict(points=512, width=16),
    ("encoder", "dgcnn_seg"):         dict(points=512, width=32, neighbours=10),
    ("encoder", "detr"):              dict(points=2048, width=96, depth=1, neighbours=16, stride=8, radius=0.4,
                                           dropout=0.0),

    # A short run cannot grow the logits until they outweigh the Gumbel noise, so it starts them large, and
    # weakens the KL term, which would flatten them again.
    ("dvae",):                        dict(epochs=3, batch_size=32, lr=2e-3, vit="none", width=64, codes=128, hidden=16,
                                           logit_gain=5.0, kl_weight=0.005),

    ("dvae|pretrain|finetune|robustness|saliency|fewshot",): dict(optimizer="muon", muon_limit=128),

    ("pretrain",):                    dict(epochs=14, batch_size=64, lr=3e-3),
    ("pretrain", "rae"):              dict(epochs=64, regressor_depth=1, decoder_depth=1, momentum=0.99),
    ("pretrain", "dae|mae"):          dict(decoder_depth=1, decoder_width=512),
    ("pretrain", "dae", "dgcnn"):     dict(epochs=12),
    # In a short run the masked patches alone teach a small Transformer little.
    ("pretrain", "dae", "transformer|hierarchical"): dict(global_weight=0.2),

    # Twice as many patches, of the same radius.
    ("probe", "transformer", "stride 8"):                   dict(stride=4),
    ("finetune|fewshot", "rae", "transformer", "stride 8"): dict(stride=4),

    ("finetune|robustness|saliency",):      dict(epochs=6, batch_size=64, lr=3e-3, evaluate_every=2),
    ("finetune|robustness", "whole cloud"): dict(epochs=16, lr=5e-3, muon_limit=256),
    ("finetune", "rae", "transformer", "full"):            dict(epochs=12, lr=2e-3),
    ("finetune", "rae", "transformer", "full", "scratch"): dict(lr=4e-3),
    ("finetune|robustness|saliency", "small set"): dict(batch_size=16, lr=2e-3),
    ("finetune", "shapes"):                 dict(votes=5),
    ("fewshot",):                           dict(epochs=10, batch_size=16, lr=2e-3, evaluate_every=10),
    ("finetune|fewshot",):                  dict(smoothing=0.2),
    # These runs are too short to gain from scaling and shifting. Read-out (a) spends the regressor's time on steps.
    ("finetune|fewshot|saliency", "scale+translate"): dict(augment="none"),
    ("finetune|fewshot|robustness", "read-out b|read-out sum"): dict(readout="a"),

    ("segment",):                     dict(epochs=240, batch_size=8, lr=2e-3, hidden=48, within_category=True,
                                           evaluate_every=20),
    ("segment", "transformer"):       dict(points=512, stride=8, neighbours=16),  # more patches, of the same radius
    ("detect",):                      dict(epochs=60, lr=2e-3, crop_tries=8),
    ("detector",):                    dict(queries=128, depth=2, head_dropout=0.0, warm_start=True),
}

DEMO: Preset = {
    ("encoder",):                     dict(embed_width=8, init="torch"),
    ("encoder", "transformer"):       dict(points=128, width=48, depth=2, heads=2, neighbours=16, stride=8),
    ("encoder", "dgcnn"):             dict(points=64, width=16, neighbours=6),
    ("encoder", "pointnet"):          dict(points=64, width=8),
    ("encoder", "pointnet2"):         dict(points=128, width=8, neighbours=4, stride=4, init="position"),
    ("encoder", "point_transformer"): dict(points=128, width=8, neighbours=4, coarsest=8, pooling="max"),
    ("encoder", "hierarchical"):      dict(points=128, width=16, depth=1, heads=2, neighbours=8, stride=2,
                                           init="position"),
    ("encoder", "pointnet_seg"):      dict(points=128, width=4),
    ("encoder", "dgcnn_seg"):         dict(points=64, width=16, neighbours=6),
    ("encoder", "detr"):              dict(points=512, width=64, depth=1, neighbours=16, stride=8, radius=0.5,
                                           dropout=0.0),

    ("dvae",):                        dict(epochs=3, batch_size=16, lr=1e-2, vit="none", width=32, codes=32, hidden=8,
                                           logit_gain=15.0, seed_gain=50.0, kl_weight=0.003),

    ("pretrain",):                    dict(epochs=16, batch_size=32, lr=5e-3),
    ("dvae|pretrain",):               dict(optimizer="muon", muon_limit=64),
    ("pretrain", "rae"):              dict(regressor_depth=1, decoder_depth=1, momentum=0.98, mask_ratio=(0.5,),
                                           augment="rotate_y"),
    ("pretrain", "dae|mae"):          dict(decoder_depth=1, decoder_width=128),
    ("pretrain", "dae", "transformer|dgcnn"): dict(pose="heading"),
    ("pretrain", "dae", "transformer"): dict(global_weight=0.3),
    ("pretrain", "dae", "dgcnn"):     dict(epochs=14, lr=1e-2, corruption="affine:1+drop_local:0.2:2",
                                           decoder_points=256),
    ("pretrain", "dae|mae", "detr"):  dict(epochs=4, lr=3e-3),

    ("finetune|robustness|saliency",): dict(epochs=8, batch_size=25, lr=1e-3, evaluate_every=2),
    ("fewshot",):                     dict(epochs=5, batch_size=25, lr=2e-3, evaluate_every=5),
    ("finetune|fewshot", "shapes"):   dict(augment="rotate_y", smoothing=0.2),
    ("finetune", "shapes"):           dict(votes=3),
    ("finetune|fewshot", "read-out b|read-out sum"): dict(readout="d"),
    ("finetune|fewshot", "read-out class"): dict(readout="pooled"),

    ("segment",):                     dict(epochs=10, batch_size=20, lr=5e-3, hidden=16, within_category=True,
                                           evaluate_every=5),
    ("detect",):                      dict(epochs=10, lr=3e-3, crop_tries=8),
    ("detector",):                    dict(queries=64, depth=2, head_dropout=0.0, warm_start=True),

    # About as many steps as on the built-in shapes.
    ("small set", "dvae|pretrain|finetune|robustness|saliency|segment"): dict(min_steps=60),
}
# fmt: on

PRESETS: dict[str, Preset] = {
    "paper": SMALL_SETS,
    "fast": {**FAST, **SMALL_SETS},
    "small": {**SMALL, **SMALL_SETS},
    "demo": DEMO,
}
NAMES = tuple(PRESETS)
SMALL_SET = 5000  # training clouds, below which a user's own folder counts as a `small set`


def values(preset: str, *tags: str) -> Fields:
    """What a preset sets for a run that these words describe."""
    found: Fields = {}
    for key, line in PRESETS[preset].items():
        if recipes.matches(key, tags):
            found.update(line)
    return found


def full_size(preset: str) -> bool:
    """Whether a preset has the papers' encoders, and so reads as many points as the papers do."""
    return not values(preset, "encoder")


def encoder(preset: str, name: str | None, method: str) -> models.EncoderConfig:
    """An encoder's sizes. Point-RAE's Transformer differs from Point-DAE's in its class token and its pooling."""
    name = name or "transformer"
    if name not in models.ENCODERS:
        raise InputError(f"--encoder {name}: choose from {', '.join(models.ENCODERS)}")
    sizes = replace(models.ENCODERS[name].paper, **values(preset, "encoder", name))
    if method == "rae" and name == "transformer":
        sizes = replace(sizes, class_token=True, pooling="concat")
    return sizes
