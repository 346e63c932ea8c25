"""Point-RAE (Liu et al.): regress the masked patches' representations first, and decode only those.

Copy this file with models.py and fps_knn.py. `PointRAE` wraps a `models.Transformer` and returns its losses;
`read_out` gives the features that Sec. 4.5 fine-tunes on. Z is the encoder's output, Ẑ the regressor's, and
Z̄ the moving-average encoder's.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

import fps_knn
import models
from fps_knn import InputError

Tokenize = Callable[[Tensor, Tensor], Tensor]  # centres and patches -> one target (b, m, c) per patch


@dataclass(frozen=True)
class Config:
    mask_ratio: Annotated[tuple[float, ...], "share of patches masked, or a range drawn from per batch"] = (0.8,)
    regressor_depth: Annotated[int, "layers in the mask regressor; 0 removes it and the alignment"] = 4
    decoder_depth: Annotated[int, "Transformer blocks in the decoder"] = 2
    alignment: Annotated[Literal["cosine", "mse", "info_nce", "nt_xent"], "alignment loss"] = "cosine"
    target: Annotated[Literal["tokens", "points"], "the tokenizer's features, or the patches themselves"] = "tokens"
    momentum: Annotated[float, "momentum of the moving-average encoder"] = 0.996
    target_width: int = 384  # the tokenizer's


class Output(NamedTuple):
    losses: dict[str, Tensor]
    feature: Tensor  # (b, c), pooled from the visible patches
    seen: Tensor  # (b, any, 3), the encoder's input
    centers: Tensor  # (b, m, 3) of the masked patches
    regressed: Tensor  # Ẑ (b, m, c)
    predicted: Tensor  # (b, m, target width), or (b, m, k, 3) points
    target: Tensor  # likewise


class RegressorLayer(nn.Module):
    """Cross-attention from the mask queries to [Z; queries], then an MLP whose residual is the normalised input."""

    def __init__(self, width: int, heads: int, drop_path: float) -> None:
        super().__init__()
        self.norm_q, self.norm_k, self.norm_v, self.norm2 = (models.LayerNorm(width) for _ in range(4))
        self.attn = models.Attention(width, heads)
        self.mlp = models.mlp(width, 4 * width, width, activation=nn.GELU)
        self.drop = models.DropPath(drop_path)

    def forward(self, queries: Tensor, encoded: Tensor, position: Tensor) -> Tensor:
        memory = torch.cat([encoded, queries], 1)
        placed = memory + position
        update = self.attn(self.norm_q(placed[:, encoded.shape[1] :]), self.norm_k(placed), self.norm_v(memory))
        h = self.norm2(queries + self.drop(update))
        return h + self.drop(self.mlp(h))


class Regressor(nn.Module):
    """The mask regressor (Sec. 4.1). It owns the mask token and the positions, which the decoder shares."""

    def __init__(self, width: int, heads: int, depth: int, drop_path: float = 0.1) -> None:
        super().__init__()
        self.mask_token = models.token(1, 1, width)
        self.position = models.position_mlp(width)
        self.layers = nn.ModuleList(RegressorLayer(width, heads, p) for p in models.drop_rates(drop_path, depth))
        self.norm = models.LayerNorm(width) if depth else nn.Identity()
        for layer in self.layers.modules():
            if isinstance(layer, RegressorLayer):
                models.initialise(layer, "xavier")
                for third in layer.attn.qkv.weight.chunk(3):  # q, k and v count as three layers here
                    nn.init.xavier_uniform_(third)

    def forward(self, encoded: Tensor, position: Tensor) -> Tensor:
        """Z (b, v, c) and the positions (b, v + m, c) of visible, then masked patches -> Ẑ (b, m, c)."""
        queries = models.copies(self.mask_token, encoded, position.shape[1] - encoded.shape[1])
        for layer in self.layers:
            queries = layer(queries, encoded, position)
        return self.norm(queries)

    def in_place(self, encoded: Tensor, centers: Tensor) -> Tensor:
        """Ẑ for fine-tuning (Sec. 4.5): nothing is masked, and the queries sit on the same centres as Z."""
        return self(encoded, self.position(centers).repeat(1, 2, 1))


def cosine_loss(predicted: Tensor, target: Tensor) -> Tensor:
    return 1 - F.cosine_similarity(fps_knn.at_least_fp32(predicted), fps_knn.at_least_fp32(target), dim=-1).mean()


def alignment_loss(regressed: Tensor, target: Tensor, kind: str, temperature: float = 0.1) -> Tensor:
    """Eq. 2, or a rival from Table 8. The contrastive two take a cloud's other masked patches as negatives."""
    regressed, target = fps_knn.at_least_fp32(regressed), fps_knn.at_least_fp32(target)
    if kind == "cosine":
        return cosine_loss(regressed, target)
    if kind == "mse":
        return F.mse_loss(regressed, target)
    a, b = F.normalize(regressed, dim=-1), F.normalize(target, dim=-1)
    if kind == "nt_xent":  # both directions, with negatives from a patch's own side as well
        a, b = torch.cat([a, b], 1), torch.cat([b, a], 1)
    m = a.shape[1]
    logits = a.new_zeros(len(a), m, m).baddbmm_(a, b.mT, alpha=1 / temperature)  # in place, to stay in fp32
    if kind == "nt_xent":
        logits = logits.masked_fill(torch.eye(m, dtype=torch.bool, device=a.device).roll(m // 2, 1), -torch.inf)
    return -logits.log_softmax(-1).diagonal(dim1=1, dim2=2).mean()


class PointRAE(nn.Module):
    followed: Tensor  # the encoder's biases and gains when the moving average last moved

    def __init__(self, encoder: models.Transformer, config: Config) -> None:
        super().__init__()
        check(config, encoder.config)
        self.encoder, self.config = encoder, config
        width, heads = encoder.config.width, encoder.config.heads
        self.regressor = Regressor(width, heads, config.regressor_depth)
        self.decoder = models.Stack(width, heads, models.drop_rates(0.1, config.decoder_depth))
        self.norm = models.LayerNorm(width) if config.decoder_depth else nn.Identity()
        self.head = nn.Linear(
            width, config.target_width if config.target == "tokens" else 3 * encoder.config.neighbours
        )
        models.initialise(self.decoder, "xavier")
        if config.regressor_depth:
            self.ema = copy.deepcopy(encoder).requires_grad_(False)
            for module in self.ema.modules():
                if isinstance(module, models.DropPath):
                    module.rate = 0
            self.register_buffer("followed", torch.full_like(self.witness(), torch.nan), persistent=False)

    def draw_masked(self) -> int:
        """How many patches to mask. `forward` draws this itself unless it is given, as a compiled step needs."""
        return models.draw_masked(self.encoder.config.patches, self.config.mask_ratio)

    def forward(
        self,
        clean: Tensor,
        tokenize: Tokenize | None = None,
        *,
        split: models.Split | None = None,
        masked: int | None = None,
        new_step: bool = False,
    ) -> Output:
        """In training, the moving average advances once per optimiser step. `new_step` says that this begins one."""
        # Cut the cloud into patches and mask most. In `centers` and `patches` the m masked ones come last.
        groups = self.encoder.group(clean)
        visible, hidden = split or models.random_split(groups.centers, self.config.mask_ratio, masked)
        centers, patches = groups.pick(torch.cat([visible, hidden], 1)).cut(clean)
        seen = groups.pick(visible).cut(clean)
        m, losses = hidden.shape[1], {}

        if self.config.regressor_depth:
            # Encode the visible patches, and regress the masked ones' representations from them (Sec. 4.1).
            position = self.regressor.position(centers)
            encoded = self.encoder.encode(seen.centers, seen.offsets)
            regressed = self.regressor(encoded, position)

            # Align those with the moving average's encoding of the masked patches (Eq. 2).
            with torch.no_grad():
                aligned = self.ema.encode(centers[:, -m:], patches[:, -m:])  # Z̄ (Sec. 4.2)
                if self.training:
                    self.advance_average(new_step)
            losses["alignment"] = alignment_loss(regressed, aligned, self.config.alignment)

            # Decode Ẑ alone: the decoder never sees Z (Sec. 4.3).
            decoded = self.decoder(regressed, position[:, -m:])
        else:
            encoded, regressed, decoded = self.without_regressor(seen, centers, m)

        # Predict the tokenizer's features of the masked patches (Eq. 1), or their points.
        predicted = self.head(self.norm(decoded))
        if self.config.target == "points":
            predicted = rearrange(predicted, "b m (k xyz) -> b m k xyz", xyz=3)
            target = patches[:, -m:]
            losses["reconstruction"] = fps_knn.chamfer(predicted.flatten(0, 1), target.flatten(0, 1)).mean()
        else:
            assert tokenize is not None, "target='tokens' needs a tokenizer"
            target = tokenize(centers, patches)[:, -m:]
            losses["reconstruction"] = cosine_loss(predicted, target)
        losses["loss"] = losses["reconstruction"] + losses.get("alignment", 0)  # Eq. 3
        feature = models.pool(encoded, "concat")
        return Output(losses, feature, fps_knn.join(*seen), centers[:, -m:], regressed, predicted, target)

    def witness(self) -> Tensor:
        return torch.cat([weight.detach() for weight in self.encoder.parameters() if weight.ndim == 1])

    def advance_average(self, new_step: bool) -> None:
        """Unless told of a new step, look whether the encoder has changed: gradient accumulation calls twice in one."""
        averages, weights, witness = list(self.ema.parameters()), list(self.encoder.parameters()), self.witness()
        if new_step:
            get_ema_multi_avg_fn(self.config.momentum)(averages, weights, None)
        else:
            rate = witness.new_full((), 1 - self.config.momentum).where((witness != self.followed).any(), 0)
            for average, weight in zip(averages, weights, strict=True):
                average.lerp_(weight, rate)
        self.followed.copy_(witness)

    def without_regressor(self, seen: fps_knn.Patches, centers: Tensor, m: int) -> tuple[Tensor, Tensor, Tensor]:
        """Table 4c. Mask tokens go to the decoder, as in ACT, or without one to the encoder, as in BERT."""
        masks = self.regressor.mask_token.expand(len(centers), m, -1)
        if self.config.decoder_depth:
            encoded = self.encoder.encode(seen.centers, seen.offsets)
            decoded = self.decoder(torch.cat([encoded, masks], 1), self.regressor.position(centers), last=m)
            return encoded, decoded, decoded
        tokens = torch.cat([self.encoder.embed(seen.offsets), masks], 1)
        tokens = self.encoder.attend(torch.cat([seen.centers, centers[:, -m:]], 1), tokens)[:, -centers.shape[1] :]
        return tokens[:, :-m], tokens[:, -m:], tokens[:, -m:]


def check(config: Config, encoder: models.EncoderConfig) -> None:
    if not issubclass(encoder.kind, models.Transformer):
        raise InputError(f"Point-RAE regresses the patch tokens of transformer; it cannot use {encoder.encoder}")
    models.check_mask_ratio(config.mask_ratio)
    if not 0 <= config.momentum <= 1:
        raise InputError("the momentum lies between 0 and 1")
    if not config.regressor_depth and config.alignment != "cosine":
        raise InputError("without a regressor there is nothing to align")


def read_out(
    encoder: models.Transformer,
    regressor: Regressor | None,
    points: Tensor,
    how: str,
    groups: fps_knn.Groups | None = None,
) -> Tensor:
    """Fig. 4: pool Z (a), Ẑ (b), their union (c), or each and concatenate (d); `sum` adds the two (few-shot)."""
    centers, patches = (groups or encoder.group(points)).cut(points)
    encoded = encoder.encode(centers, patches)
    if how == "a":
        return models.pool(encoded, "concat")
    assert regressor is not None, f"read-out {how} needs a regressor"
    regressed = regressor.in_place(encoded, centers)
    if how in ("b", "c"):
        return models.pool(regressed if how == "b" else torch.cat([encoded, regressed], 1), "concat")
    z, z_hat = models.pool(encoded, "concat"), models.pool(regressed, "concat")
    return torch.cat([z, z_hat], -1) if how == "d" else z + z_hat
