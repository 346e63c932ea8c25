"""An encoder with a classification head, as each paper fine-tunes it.

Copy this file with point_rae.py, models.py and fps_knn.py.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import repeat
from torch import Tensor, nn

import fps_knn
import models
import point_rae
from fps_knn import InputError

REGRESSOR_READOUTS = ("b", "c", "d", "sum")


@dataclass(frozen=True)
class Config:
    classes: int
    readout: str = "pooled"  # the encoder's own feature; "class": [class token; max]; or a `point_rae.read_out`
    hidden: tuple[int, ...] = (512, 256)
    dropout: tuple[float, ...] = (0.5, 0.5)
    slope: float = 0.0  # of the head's (leaky) ReLU
    regressor_depth: int = 4
    frozen: bool = False  # train the head alone
    use_size: bool = False  # the head also reads each object's size, which normalising a cloud removes


# Point-DAE gives each encoder its customary head.
DAE_HEADS: dict[str, models.Fields] = {
    "pointnet": {"dropout": (0.3, 0.0)},
    "dgcnn": {"dropout": (0.0, 0.5), "slope": 0.2},
    "hierarchical": {"hidden": (256, 256)},
}


class Sizes(nn.Module):
    """Joins each object's log extents to its standardised features.

    Three numbers would drown among hundreds, so they are repeated until they make up a third of the whole.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.copies = max(features // 6, 1)
        self.register_buffer("mean", torch.zeros(3))
        self.register_buffer("std", torch.ones(3))

    @staticmethod
    def logs(extents: Tensor) -> Tensor:
        """A flat object counts as a thousandth as thick as it is long."""
        return extents.float().maximum(1e-3 * extents.float().amax(-1, keepdim=True)).clamp(min=1e-30).log()

    def fit(self, extents: Tensor) -> Sizes:
        """Call this before training: the training set's extents (any, 3) standardise all others."""
        self.mean.copy_(self.logs(extents).mean(0))
        self.std.copy_(self.logs(extents).std(0, correction=0).clamp(min=0.05))  # sizes within 5% are alike
        return self

    def forward(self, features: Tensor, extents: Tensor | None) -> Tensor:
        if extents is None:
            raise InputError("this classifier was trained with each object's size, so it needs their extents")
        sizes = ((self.logs(extents) - self.mean) / self.std).to(features.dtype)
        return torch.cat([features, repeat(sizes, "b s -> b (copies s)", copies=self.copies)], -1)


class Classifier(nn.Module):
    regressor: point_rae.Regressor | None

    def __init__(self, encoder: models.Encoder, config: Config) -> None:
        super().__init__()
        self.encoder, self.config = encoder, config
        sizes = encoder.config
        if config.readout in REGRESSOR_READOUTS:
            self.regressor = point_rae.Regressor(sizes.width, sizes.heads, config.regressor_depth, drop_path=0.2)
        else:
            self.regressor = None
        self.requires_grad_(not config.frozen)

        width = {"pooled": encoder.dim, "d": 4 * sizes.width}.get(config.readout, 2 * sizes.width)
        if config.use_size:
            self.standardise, self.sizes = models.BatchNorm(width, affine=False), Sizes(width)
            width += 3 * self.sizes.copies
        self.head = nn.Sequential()
        for hidden, rate in zip(config.hidden, config.dropout, strict=True):
            self.head.extend([nn.Linear(width, hidden), models.BatchNorm(hidden)])
            self.head.extend([nn.LeakyReLU(config.slope), nn.Dropout(rate)])
            width = hidden
        self.head.append(nn.Linear(width, config.classes))

    def train(self, mode: bool = True) -> Classifier:
        """A frozen backbone stays in eval mode, so that its BatchNorm statistics are frozen too."""
        super().train(mode and not self.config.frozen)
        self.head.train(mode)
        if self.config.use_size:
            self.standardise.train(mode)
        return self

    def group(self, points: Tensor) -> fps_knn.Groups | tuple[()]:
        """The patches that `forward` would cut, which clouds that are scored again and again need only once."""
        if isinstance(self.encoder, models.Transformer) and self.config.readout != "pooled":
            return self.encoder.group(points)
        return ()

    def features(self, points: Tensor, *groups: Tensor) -> Tensor:
        if self.config.readout == "pooled":
            return self.encoder(points)
        assert isinstance(self.encoder, models.Transformer), "the other read-outs are of a Transformer's tokens"
        grouped = fps_knn.Groups(*groups) if groups else self.encoder.group(points)
        if self.config.readout == "class":
            centers, patches = grouped.cut(points)
            tokens = self.encoder.attend(centers, self.encoder.embed(patches))
            return torch.cat([tokens[:, 0], models.max_pool(tokens[:, 1:])], -1)
        return point_rae.read_out(self.encoder, self.regressor, points, self.config.readout, grouped)

    def forward(self, points: Tensor, extents: Tensor | None = None, *groups: Tensor) -> Tensor:
        """(b, n, 3) -> logits (b, classes). `extents` (b, 3) are length, height and width, in the data's own units.

        `groups` are those of `self.group(points)`, if the caller has kept them.
        """
        features = self.features(points, *groups)
        if self.config.use_size:
            features = self.sizes(self.standardise(features), extents)
        return self.head(features)


def cross_entropy(logits: Tensor, labels: Tensor, smoothing: float = 0) -> Tensor:
    """Per cloud. The label keeps 1 - smoothing and the other classes share the rest (torch shares it among all)."""
    classes = logits.shape[-1]
    return F.cross_entropy(
        logits.float(), labels, reduction="none", label_smoothing=smoothing * classes / (classes - 1)
    )


def restore(checkpoint: models.Checkpoint) -> Classifier:
    """The classifier in a checkpoint of finetune.py, in eval mode."""
    return models.restore(Classifier, Config(**checkpoint["classifier"]), checkpoint)
