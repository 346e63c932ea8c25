"""Point-RAE's tokenizer: ACT's discrete VAE, with a frozen, prompted image ViT between its two halves.

Copy this file with models.py and fps_knn.py.

    patches -> embed -> graph -> logits -> Gumbel sample of the codebook -> ViT -> graph -> f -> fold -> patches

Stage I trains it to rebuild the patches. In Stage II, f is what Point-RAE predicts.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

import fps_knn
import models
from fps_knn import InputError


@dataclass(frozen=True)
class Config:
    points: Annotated[int, "points per input cloud"] = 1024
    width: Annotated[int, "channels of a code and of the target f"] = 384
    codes: Annotated[int, "entries in the codebook"] = 8192
    neighbours: Annotated[int, "points per patch"] = 32
    stride: Annotated[int, "input points per patch centre"] = 16
    kl_weight: Annotated[float, "final weight of the KL term that spreads the codes"] = 0.1
    hidden: int = 128  # every hidden layer is a multiple of this
    logit_gain: float = 1.0  # initial gain of the logits' GroupNorm
    seed_gain: float = 1.0  # initial gain of the fold's weights on its seeds and coarse points
    prompts: int = 64
    vit_width: int = 768
    vit_depth: int = 12  # 0: no ViT, the plain dVAE
    vit_heads: int = 12

    def __post_init__(self) -> None:
        if any(size < 4 or size % 4 for size in (self.width, self.codes, self.neighbours)):
            raise InputError("the tokenizer's width, codes and neighbours must be positive multiples of 4")
        if min(self.points, self.stride) < 1:
            raise InputError("the tokenizer's points and stride are each at least 1")


class Graph(nn.Module):
    """Four EdgeConvs over each patch's four nearest centres, joined."""

    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        widths = [hidden * i for i in (1, 2, 4, 4, 8)]
        self.stem = nn.Linear(inputs, hidden)
        self.convs = nn.ModuleList(models.EdgeConv(i, o, groups=4) for i, o in itertools.pairwise(widths))
        self.linear = nn.Linear(sum(widths[1:]), outputs, bias=False)
        self.norm = nn.GroupNorm(4, outputs)

    def forward(self, x: Tensor, graph: Tensor) -> Tensor:
        x, stages = self.stem(x), []
        for conv in self.convs:
            x = conv(x, graph)
            stages.append(x)
        return F.leaky_relu(models.group_norm(self.norm, self.linear(torch.cat(stages, -1))), 0.2)


class Bridge(nn.Module):
    """The frozen ViT. Each block gets its own learned prompts, whose outputs are discarded.

    So a prompt only ever supplies a key and a value, and without dropout these are the same for every cloud.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        width, depth = config.vit_width, config.vit_depth
        self.enter, self.leave = nn.Linear(config.width, width), nn.Linear(width, config.width)
        self.position = models.position_mlp(width)
        self.prompt_tokens = models.token(depth, config.prompts, width)
        self.prompt_positions = models.token(depth, config.prompts, width)
        self.blocks = nn.ModuleList(
            models.Block(width, config.vit_heads, qkv_bias=True, eps=1e-6) for _ in range(depth)
        )
        self.norm = models.LayerNorm(width, 1e-6)
        self.blocks.requires_grad_(False)
        self.norm.requires_grad_(False)

    def forward(self, x: Tensor, centers: Tensor) -> Tensor:
        x, position = self.enter(x), self.position(centers)
        for block, tokens, places in zip(self.blocks, self.prompt_tokens, self.prompt_positions, strict=True):
            prompts = tokens.to(x.dtype).expand(x.shape[0] if self.training else 1, -1, -1)
            prompts = F.dropout(prompts, 0.1, self.training) + places.to(x.dtype)
            x = block(x + position, prompts=prompts)
        return self.leave(self.norm(x))


class Folded(NamedTuple):
    coarse: Tensor  # (b, m, k / 4, 3)
    fine: Tensor  # (b, m, k, 3)


class Fold(nn.Module):
    """f -> a coarse patch, and a fine one that unfolds each of its points into four."""

    seeds: Tensor

    def __init__(self, width: int, hidden: int, k: int) -> None:
        super().__init__()
        self.coarse = models.mlp(width, 8 * hidden, 8 * hidden, k // 4 * 3)
        self.fine = models.mlp(width + 5, 4 * hidden, 4 * hidden, 3, norm=True)
        self.register_buffer("seeds", 0.05 * torch.tensor([[-1, -1], [1, -1], [-1, 1], [1, 1]]), persistent=False)

    def forward(self, f: Tensor) -> Folded:
        coarse = rearrange(fps_knn.at_least_fp32(self.coarse(f)), "b m (n xyz) -> b m n 1 xyz", xyz=3)
        fine = coarse + models.on_concat(self.fine, rearrange(f, "b m c -> b m 1 1 c"), self.seeds, coarse)
        return Folded(coarse[..., 0, :], rearrange(fine, "b m n seed xyz -> b m (n seed) xyz"))


def ramp(x: Tensor) -> Tensor:
    return (1 - (math.pi * x.clamp(0, 1)).cos()) / 2


def schedules(progress: Tensor) -> tuple[Tensor, Tensor]:
    """Gumbel temperature and share of the KL weight. ACT ramps both over 100,000 of 196,500 steps, KL 10,000 late."""
    return 1 - 0.9375 * ramp(1.965 * progress), ramp(1.965 * progress - 0.1)


class Tokenizer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.embed = models.PatchEmbed.of_points(config.hidden, config.width)
        self.to_logits = Graph(config.width, config.hidden, config.codes)
        self.codebook = nn.Parameter(torch.randn(config.codes, config.width))
        self.bridge = Bridge(config) if config.vit_depth else None
        self.to_features = Graph(config.width, config.hidden, config.width)
        self.fold = Fold(config.width, config.hidden, config.neighbours)
        nn.init.constant_(self.to_logits.norm.weight, config.logit_gain)
        models.amplify(self.get_parameter("fold.fine.0.weight")[:, config.width :], config.seed_gain)

    def logits(self, centers: Tensor, patches: Tensor) -> tuple[Tensor, Tensor]:
        """(b, m, codes), and the centres' kNN graph."""
        graph = fps_knn.knn(centers, centers, 4)
        return self.to_logits(self.embed(patches), graph), graph

    def features(self, sampled: Tensor, centers: Tensor, graph: Tensor) -> Tensor:
        return self.to_features(sampled if self.bridge is None else self.bridge(sampled, centers), graph)

    @torch.no_grad()
    def tokenize(self, centers: Tensor, patches: Tensor, noise: bool = True) -> Tensor:
        """Stage II's target f (b, m, width). A hard Gumbel sample is a draw from the softmax, and a lookup."""
        logits, graph = self.logits(centers, patches)
        codes = draw(logits) if noise else logits.argmax(-1)
        return self.features(self.codebook[codes], centers, graph)

    def forward(self, points: Tensor, progress: Tensor | float) -> dict[str, Tensor]:
        """Stage I's losses, at `progress` from 0 to 1 through training. A CUDA graph needs it as a 0-d tensor."""
        temperature, kl_share = schedules(torch.as_tensor(progress))

        # Encode each patch as logits over the codebook, and take a soft Gumbel sample of the codes.
        count = max(points.shape[1] // self.config.stride, 1)
        centers, patches = fps_knn.group(points, count, self.config.neighbours).cut(points)
        logits, graph = self.logits(centers, patches)
        sampled = (add_gumbel(logits) / temperature).softmax(-1) @ self.codebook

        # Rebuild the patches from it.
        coarse, fine = (
            fps_knn.chamfer(rebuilt.flatten(0, 1), patches.flatten(0, 1), squared=False).mean() / 2
            for rebuilt in self.fold(self.features(sampled, centers, graph))
        )

        # Spread the codes: KL(uniform ‖ q), where q is a cloud's mean distribution over them.
        log_p = logits.log_softmax(-1)
        log_q = log_p.logsumexp(1) - math.log(count)
        kl = -log_q.mean() - math.log(self.config.codes)
        loss = coarse + fine + kl_share * self.config.kl_weight * kl

        # For the log. With a confidence near 1 / codes, a sampled token is pure noise.
        likeliest = log_p.detach().max(-1)
        used = logits.new_zeros(self.config.codes).scatter(0, likeliest.indices.flatten(), 1).sum()
        confidence = likeliest.values.exp().mean()
        return {"loss": loss, "chamfer": fine, "kl": kl, "codes_used": used, "code_confidence": confidence}


def add_gumbel(logits: Tensor) -> Tensor:
    """Gumbel noise is -log E, for an exponential E."""
    return logits - torch.empty_like(logits).exponential_().log_()


def draw(logits: Tensor) -> Tensor:
    """(..., codes) -> (...), distributed as the argmax of `add_gumbel`, from one random number and not one per code."""
    below = fps_knn.at_least_fp32(logits).softmax(-1).cumsum(-1)
    codes = torch.searchsorted(below, torch.rand_like(below[..., :1]), right=True)
    return codes[..., 0].clamp(max=logits.shape[-1] - 1)  # the sum may fall short of 1
