"""Point-DAE (Zhang et al.): corrupt a cloud, encode it, and reconstruct the clean one (Eq. 1).

Copy this file with models.py, corruptions.py and fps_knn.py. `build(encoder, Config())` wraps any encoder, one of
models.py or your own module from clouds (b, n, 3) to features (b, c), in a model whose forward pass takes clean clouds
and returns its losses. Point-MAE is the case `POINT_MAE`.
"""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, replace
from typing import Annotated, Literal, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

import corruptions
import fps_knn
import models
from fps_knn import InputError
from models import Split


@dataclass(frozen=True)
class Config:
    corruption: Annotated[str, "none, a name, or names joined by +; name:x sets a magnitude"] = "affine+drop_patch"
    mask_ratio: Annotated[tuple[float, ...], "share of patches masked, or a range drawn from per batch"] = (0.5, 0.8)
    objective: Annotated[Literal["local+global", "local", "global", "whole"], "what is reconstructed"] = "local+global"
    global_weight: Annotated[float, "λ, the weight of the global loss"] = 0.005
    global_decoder: Annotated[Literal["fc", "fold"], "decoder of the global shape or whole cloud"] = "fc"
    local_decoder: Annotated[Literal["fc", "fold"], "decoder of a patch"] = "fold"
    denoise: Annotated[Literal["both", "masking", "none"], "which corruptions are undone; others only augment"] = "both"
    decoder_depth: Annotated[int, "Transformer blocks in the decoder"] = 4
    decoder_width: int = 1024  # of the FC decoder
    decoder_points: int = 0  # that it rebuilds a whole cloud with; 0 for as many as the encoder reads


POINT_MAE = Config("drop_patch", mask_ratio=(0.6,), objective="local", local_decoder="fc")


class Output(NamedTuple):
    losses: dict[str, Tensor]
    feature: Tensor  # (b, c), pooled from what the encoder saw
    seen: Tensor  # (b, any, 3), the encoder's input
    rebuilt: Tensor  # (b, any, 3)


class Local(NamedTuple):
    """The local half of a Transformer's output."""

    loss: Tensor
    rebuilt: Tensor  # (b, any, 3), the predicted patches on their centres


# Decoders: features (..., c) -> points (..., count, 3)


class FullyConnected(nn.Module):
    """Eq. 5."""

    def __init__(self, widths: list[int], count: int) -> None:
        super().__init__()
        self.layers = models.mlp(*widths, 3 * count)

    def forward(self, features: Tensor) -> Tensor:
        return rearrange(self.layers(features), "... (n xyz) -> ... n xyz", xyz=3)


class Folding(nn.Module):
    """Eq. 6, applied twice: fold the smallest square grid with `count` points, then fold the result."""

    grid: Tensor

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        side = torch.linspace(-0.3, 0.3, math.ceil(math.sqrt(count)))
        self.register_buffer("grid", torch.cartesian_prod(side, side), persistent=False)
        self.first = models.mlp(width + 2, width, width, 3)
        self.second = models.mlp(width + 3, width, width, 3)

    def forward(self, features: Tensor) -> Tensor:
        shared, points = rearrange(features, "... c -> ... 1 c"), self.grid
        for fold in self.first, self.second:
            points = models.on_concat(fold, shared, points)
        return points


def shape_decoder(config: Config, width: int, count: int) -> nn.Module:
    hidden = config.decoder_width
    return Folding(width, count) if config.global_decoder == "fold" else FullyConnected([width, hidden, hidden], count)


def patch_decoder(config: Config, width: int, count: int) -> nn.Module:
    return Folding(width, count) if config.local_decoder == "fold" else FullyConnected([width], count)


def patch_chamfer(predicted: Tensor, patches: Tensor) -> Tensor:
    """(b, m, any, 3), (b, m, k, 3) -> (b, m)."""
    return fps_knn.chamfer(predicted.flatten(0, 1), patches.flatten(0, 1)).view(patches.shape[:2])


class CloudDAE(nn.Module):
    """Point-DAE for encoders that take the cloud as a whole (Sec. III-B)."""

    def __init__(self, encoder: nn.Module, config: Config, dim: int, points: int) -> None:
        super().__init__()
        self.encoder, self.config, self.points = encoder, config, points
        self.decoder = shape_decoder(config, dim, config.decoder_points or points)

    def forward(self, clean: Tensor) -> Output:
        """`clean` may be denser than the encoder's input: it is corrupted first and sampled afterwards."""
        name, count = self.config.corruption, self.points

        # Corrupt: first move or add points, then remove some.
        deformed = corruptions.corrupt(clean, corruptions.select(name, lambda step: not step.masks))
        seen = corruptions.corrupt(deformed, corruptions.select(name, lambda step: step.masks), count=count)

        # Encode (Eq. 4), and decode the whole cloud from that one feature.
        feature = self.encoder(seen)
        rebuilt = self.decoder(feature)

        # Compare it with the cloud before the corruptions that are to be undone.
        target = {"both": clean, "masking": deformed, "none": seen}[self.config.denoise]  # Eq. 1, 17, 16
        target = corruptions.resample(target, min(self.config.decoder_points or count, target.shape[1]))
        loss = fps_knn.chamfer(rebuilt, target).mean()  # Eq. 7
        return Output({"loss": loss}, feature, seen, rebuilt)


class PatchDAE(nn.Module):
    """What the two Transformers share (Sec. III-C): the deformation, the mask and the loss of Eq. 13-15."""

    def __init__(self, encoder: models.Encoder, config: Config) -> None:
        super().__init__()
        self.config, self.patches = config, encoder.config.patches
        self.masks = "drop_patch" in corruptions.parse(config.corruption)
        self.local = config.objective.startswith("local")
        if config.objective != "local":
            count = encoder.config.points if config.objective == "whole" else encoder.config.patches
            width = encoder.config.width if isinstance(encoder, models.Transformer) else encoder.dim  # of a token
            self.global_decoder = shape_decoder(config, width, count)

    def deform(self, clean: Tensor) -> tuple[Tensor, Tensor]:
        """The encoder's cloud and the target cloud, point for point in the order of `clean`."""
        deformed = corruptions.corrupt(clean, corruptions.deformation(self.config.corruption))
        return deformed, clean if self.config.denoise == "both" else deformed

    def draw_masked(self) -> int:
        """How many patches to mask. `forward` draws this itself unless it is given, as a compiled step needs."""
        return models.draw_masked(self.patches, self.config.mask_ratio) if self.masks else 0

    def split(self, centers: Tensor, masked: int | None) -> Split:
        return models.random_split(centers, self.config.mask_ratio, masked if self.masks else 0)

    def finish(self, tokens: Tensor, centers: Tensor, target: Tensor, local: Local | None, seen: Tensor) -> Output:
        """Add the global loss, for which the pooled `tokens` predict all centres or the whole cloud (Eq. 14-15)."""
        feature = models.max_pool(tokens) if local is None else models.pool(tokens, "sum")
        if local is not None and self.config.objective == "local":
            return Output({"local": local.loss, "loss": local.loss}, feature, seen, local.rebuilt)
        shape = self.global_decoder(feature)
        shape_loss = fps_knn.chamfer(shape, target if self.config.objective == "whole" else centers).mean()
        if local is None:
            return Output({"global": shape_loss, "loss": shape_loss}, feature, seen, shape)
        loss = local.loss + self.config.global_weight * shape_loss
        return Output({"local": local.loss, "loss": loss, "global": shape_loss}, feature, seen, local.rebuilt)


class TransformerDAE(PatchDAE):
    def __init__(self, encoder: models.Transformer | models.DetrEncoder, config: Config) -> None:
        sizes = encoder.config
        super().__init__(encoder, config)
        self.encoder, self.unit = encoder, 1.0  # patches are predicted in this unit of length
        self.encoder_norm: nn.Module = nn.Identity()
        if self.local:
            self.mask_token = models.token(1, 1, sizes.width)
            self.position = models.position_mlp(sizes.width)
            self.decoder = models.Stack(sizes.width, sizes.heads, models.drop_rates(0.1, config.decoder_depth))
            self.norm = models.LayerNorm(sizes.width)
            self.local_decoder = patch_decoder(config, sizes.width, sizes.neighbours)
            models.initialise(self.decoder, "xavier")

    def group(self, clean: Tensor, deformed: Tensor, target: Tensor) -> tuple[fps_knn.Groups, fps_knn.Groups]:
        """The encoder's patches and the target's: both are cut where the clean cloud's lie."""
        groups = self.encoder.group(clean)
        return groups, groups

    def forward(self, clean: Tensor, split: Split | None = None, masked: int | None = None) -> Output:
        # Corrupt: deform the cloud, cut it into patches and mask some.
        deformed, target = self.deform(clean)
        inputs, groups = self.group(clean, deformed, target)
        visible, hidden = split or self.split(groups.centers, masked)

        # Encode the visible patches (Eq. 8-9).
        seen = inputs.pick(visible).cut(deformed)
        tokens = self.encoder_norm(self.encoder.encode(seen.centers, seen.offsets))

        # The targets: visible patches first, then masked ones.
        if self.config.denoise == "none":  # Eq. 16: what was masked is not asked for
            hidden = hidden[:, :0]
        centers, patches = groups.pick(torch.cat([visible, hidden], 1)).cut(target)

        # Decode the masked patches from mask tokens at their centres.
        local = None
        if self.local:
            scored = hidden.shape[1] or visible.shape[1]  # the trailing patches; with none masked, all of them
            x = torch.cat([tokens, models.copies(self.mask_token, tokens, hidden.shape[1])], 1)
            decoded = self.norm(self.decoder(x, self.position(centers), last=scored))  # Eq. 10
            predicted = self.local_decoder(decoded)  # Eq. 11
            loss = patch_chamfer(predicted, patches[:, -scored:] / self.unit).mean()  # Eq. 12
            local = Local(loss, fps_knn.join(centers[:, -scored:], predicted * self.unit))
        return self.finish(tokens, centers, target, local, fps_knn.join(*seen))


class SceneDAE(TransformerDAE):
    """For 3DETR's encoder. Its balls have a fixed radius, so the deformed and the clean cloud each get their own."""

    def __init__(self, encoder: models.DetrEncoder, config: Config) -> None:
        super().__init__(encoder, config)
        self.encoder_norm, self.unit = models.LayerNorm(encoder.dim), encoder.config.radius

    def group(self, clean: Tensor, deformed: Tensor, target: Tensor) -> tuple[fps_knn.Groups, fps_knn.Groups]:
        inputs = self.encoder.group(deformed)
        centers = fps_knn.gather(target, inputs.centers)
        members = fps_knn.ball_query(centers, target, self.unit, inputs.members.shape[-1])
        return inputs, fps_knn.Groups(inputs.centers, members)


class HierarchicalDAE(PatchDAE):
    """Point-M2AE's decoder: a block at the coarse scale, up to the middle scale, and a block there."""

    def __init__(self, encoder: models.Hierarchical, config: Config) -> None:
        sizes, (_, middle, coarse) = encoder.config, encoder.widths
        super().__init__(encoder, config)
        self.encoder = encoder
        if self.local:
            self.mask_token = models.token(1, 1, coarse)
            self.positions = nn.ModuleList(models.position_mlp(c, c) for c in (coarse, middle))
            self.decoders = nn.ModuleList(models.Stack(c, sizes.heads, [p]) for c, p in ((coarse, 0), (middle, 0.1)))
            self.fuse = models.Pointwise(nn.Linear(middle + coarse, middle), models.BatchNorm(middle), nn.GELU())
            self.refine = models.mlp(middle, middle, middle, activation=nn.GELU, norm=True)
            self.refine.append(models.BatchNorm(middle))
            self.norm = models.LayerNorm(middle)
            self.local_decoder = patch_decoder(config, middle, sizes.neighbours)
            models.initialise(self.decoders, "xavier")

    def forward(self, clean: Tensor, split: Split | None = None, masked: int | None = None) -> Output:
        # Corrupt: cut the cloud at three scales, deform it, and mask patches of the coarse scale.
        fine_groups, middle_groups, coarse_groups = scales = self.encoder.group(clean)
        deformed, target = self.deform(clean)
        visible, _ = split or self.split(coarse_groups.centers, masked)

        # Encode what is visible. The targets are the middle scale's patches and the coarse scale's centres.
        fine, middle, coarse = self.encoder.encode(deformed, scales, visible)
        patches = middle_groups.cut(fps_knn.gather(target, fine_groups.centers))
        centers = fps_knn.gather(patches.centers, coarse_groups.centers)

        # Decode at the coarse scale, carry that to the middle scale, and decode the masked patches there.
        local = None
        if self.local:
            x = torch.where(coarse.seen[..., None], coarse.tokens, self.mask_token)
            x = self.decoders[0](x, self.positions[0](centers))
            x = models.on_concat(self.fuse, middle.tokens, fps_knn.interpolate(patches.centers, centers, x))
            x = self.decoders[1](F.gelu(x + self.refine(x)), self.positions[1](patches.centers))
            predicted = self.local_decoder(self.norm(x))
            scored = ~middle.seen if self.masks else torch.ones_like(middle.seen)
            loss = patch_chamfer(predicted, patches.offsets).where(scored, 0).sum() / scored.sum().clamp(min=1)
            local = Local(loss, fps_knn.join(patches.centers, predicted))  # Eq. 12
        shown = fps_knn.gather(fine_groups.centers, fps_knn.cycle_kept(fine.seen, fine.seen.shape[1]))
        tokens = fps_knn.gather(coarse.tokens, visible)
        return self.finish(tokens, centers, target, local, fps_knn.gather(deformed, shown))


def check(config: Config, encoder: models.EncoderConfig) -> None:
    """Refuse a combination that has no meaning, with the reason."""
    steps, name = corruptions.parse(config.corruption), encoder.encoder
    if not encoder.on_patches:
        if config.objective != "whole":
            raise InputError(f"{name} has no patches, so its only objective is `whole`")
        return
    models.check_mask_ratio(config.mask_ratio)
    odd = [step for step in corruptions.reordering(config.corruption) if step != "drop_patch"]
    if odd:
        raise InputError(
            f"{odd[0]} adds or removes points, but {name} must match each patch to its clean twin: "
            "use drop_patch, jitter or the affine family"
        )
    if steps.get("drop_patch"):
        raise InputError(f"with {name}, the magnitude of drop_patch is --mask-ratio")
    if config.decoder_depth < 1 and config.objective.startswith("local"):
        raise InputError("without a decoder block, masked patches cannot see the visible ones")
    if config.denoise == "none" and (name == "hierarchical" or config.objective == "whole"):
        raise InputError("--denoise none scores the visible patches alone: it needs transformer and a patch objective")


def feature_width(encoder: nn.Module, points: int) -> int:
    """Found by trying a copy of the module, so that its own statistics stay as they are."""
    like = next(encoder.parameters(), torch.empty(0))
    clouds = torch.rand(2, points, 3, generator=torch.Generator().manual_seed(0)).to(like)
    with torch.no_grad():
        feature = copy.deepcopy(encoder).eval()(clouds)
    if not (isinstance(feature, Tensor) and feature.ndim == 2 and len(feature) == 2):
        raise InputError(f"{type(encoder).__name__} must map clouds (b, n, 3) to one tensor of features (b, c)")
    return feature.shape[1]


def build(encoder: nn.Module, config: Config, points: int = 1024) -> CloudDAE | TransformerDAE | HierarchicalDAE:
    """`points` is the input size of a module of your own; those of models.py know theirs."""
    sizes = encoder.config if isinstance(encoder, models.Encoder) else models.EncoderConfig("this encoder", points)
    if not sizes.on_patches and config.objective == Config.objective:  # without patches, the default is the cloud
        config = replace(config, objective="whole")
    check(config, sizes)
    if isinstance(encoder, models.DetrEncoder):
        return SceneDAE(encoder, config)
    if isinstance(encoder, models.Transformer):
        return TransformerDAE(encoder, config)
    if isinstance(encoder, models.Hierarchical):
        return HierarchicalDAE(encoder, config)
    dim = encoder.dim if isinstance(encoder, models.Encoder) else feature_width(encoder, points)
    return CloudDAE(encoder, config, dim, sizes.points)
