"""The layers both papers share, their encoders, and `load_encoder`.

Copy this file with fps_knn.py. Every encoder maps clouds (b, n, 3) to one pooled feature (b, encoder.dim);
`encoder.local_features(points)` gives the features of its patches or points, before they are pooled.
Channels come last throughout, so a 1×1 convolution is a Linear. Shapes: b clouds, n points, m patches or tokens,
k neighbours, c channels, h heads. The layers come first, then the encoders, and last the fast forms that both call.
"""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, TypeGuard, TypeVar, cast

import torch
import torch.nn.functional as F
from einops import rearrange, reduce
from torch import Tensor, nn

import fps_knn
from fps_knn import InputError

FORMAT = 1  # of checkpoints
Model = TypeVar("Model", bound=nn.Module)
ENCODERS: dict[str, Architecture] = {}  # filled below the encoders


@dataclass(frozen=True)
class EncoderConfig:
    """An encoder's sizes. The defaults are the standard Transformer's; `ENCODERS` has them all."""

    encoder: Annotated[str, "architecture"] = "transformer"
    points: Annotated[int, "points per input cloud"] = 1024
    width: Annotated[int, "channels of the first stage; later stages are multiples of it"] = 384
    depth: Annotated[int, "Transformer blocks (per scale, if hierarchical)"] = 12
    heads: Annotated[int, "attention heads"] = 6
    neighbours: Annotated[int, "points per patch or neighbourhood"] = 32
    stride: Annotated[float, "input points per patch centre"] = 16
    tnets: Annotated[bool, "give PointNet its two T-Nets"] = False
    embed_width: int = 128
    drop_path: float = 0.1
    radius: float = 0.2  # of detr's ball query
    dropout: float = 0.1  # in detr
    # The papers' N(0, 0.02²) suits their widths, not narrow models. For `position`, see `amplify`.
    init: Literal["normal", "torch", "position"] = "normal"
    class_token: bool = False
    # Point-DAE's max + mean, or Point-RAE's [mean; max]. point_transformer takes the mean, or else the `max`.
    pooling: Literal["sum", "concat", "max"] = "sum"
    coarsest: int = 1  # the fewest points that a stage of point_transformer keeps

    def __post_init__(self) -> None:
        if min(self.points, self.width, self.depth, self.heads, self.neighbours, self.stride) < 1:
            raise InputError("an encoder's points, width, depth, heads, neighbours and stride are each at least 1")
        if self.tnets and self.encoder != "pointnet":
            raise InputError(f"T-Nets belong to pointnet, not {self.encoder}")
        self.kind.check(self)

    @property
    def kind(self) -> type[Encoder]:
        return ENCODERS[self.encoder].build if self.encoder in ENCODERS else Encoder

    @property
    def on_patches(self) -> bool:
        return self.kind.on_patches

    def centers(self, points: int) -> int:
        return max(int(points / self.stride), 1)

    @property
    def patches(self) -> int:
        """At the coarsest scale."""
        return self.centers(self.points) // self.kind.coarsening


# Pointwise layers

BatchNorm = nn.BatchNorm1d  # torch's own, always on rows (any, c), so that SyncBatchNorm can take its place


def pointwise(layers: Iterable[nn.Module], x: Tensor) -> Tensor:
    """Apply layers to x (..., c) as to one long list of rows."""
    rows = x.reshape(-1, x.shape[-1])
    for layer in layers:
        rows = layer(rows)
    return rows.view(*x.shape[:-1], rows.shape[-1])


class Pointwise(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return pointwise(self, x)


def group_norm(norm: nn.GroupNorm, x: Tensor) -> Tensor:
    """Of x (b, ..., c). The norm wants its channels first and, under autocast, fp32: one copy does both."""
    return norm(x.movedim(-1, 1).to(norm.weight.dtype, memory_format=torch.contiguous_format)).movedim(1, -1)


def mlp(*widths: int, activation: Callable[[], nn.Module] = nn.ReLU, norm: bool = False) -> Pointwise:
    """Linear layers with (BatchNorm and) an activation between them."""
    layers = Pointwise()
    for inputs, outputs in itertools.pairwise(widths[:-1]):
        layers.append(nn.Linear(inputs, outputs))
        if norm:
            layers.append(BatchNorm(outputs))
        layers.append(activation())
    return layers.append(nn.Linear(widths[-2], widths[-1]))


def normed_mlp(*widths: int, bias: bool = False, slope: float = 0, dropout: float = 0) -> Pointwise:
    """Linear, BatchNorm and a (leaky) ReLU on every layer, the last included."""
    layers = Pointwise()
    for inputs, outputs in itertools.pairwise(widths):
        activation = nn.LeakyReLU(slope) if slope else nn.ReLU()
        layers.extend([nn.Linear(inputs, outputs, bias), BatchNorm(outputs), activation])
        if dropout:
            layers.append(nn.Dropout(dropout))
    return layers


def on_concat(layers: Iterable[nn.Module], *parts: Tensor) -> Tensor:
    """layers(concat(parts)), for parts that broadcast against each other.

    W[g; f] = W₁g + W₂f, so a part shared by many points passes the first Linear once, not once per point.
    """
    first, *rest = layers
    assert isinstance(first, nn.Linear)
    weights = first.weight.split([part.shape[-1] for part in parts], 1)
    x = F.linear(parts[0], weights[0], first.bias)
    for part, weight in zip(parts[1:], weights[1:], strict=True):
        x = x + F.linear(part, weight)
    return pointwise(rest, x)


def pool(tokens: Tensor, how: str) -> Tensor:
    mean, peak = tokens.mean(1), max_pool(tokens)
    return mean + peak if how == "sum" else torch.cat([mean, peak], -1)


class PatchEmbed(nn.Module):
    """A mini-PointNet (Point-DAE, Eq. 8): f = first(patch), token = max second([max f; f])."""

    def __init__(self, inputs: int, hidden: int, middle: int, joined: int, outputs: int) -> None:
        super().__init__()
        self.first = mlp(inputs, hidden, middle, norm=True)
        self.second = mlp(2 * middle, joined, outputs, norm=True)

    @classmethod
    def of_points(cls, hidden: int, outputs: int) -> PatchEmbed:
        return cls(3, hidden, 2 * hidden, 4 * hidden, outputs)

    def forward(self, patches: Tensor) -> Tensor:
        """(b, m, k, c) -> (b, m, outputs).

        With f = A h + a:  W[max f; f] + w = (W₂A) h + (W₁ max f + W₂a + w), and the bracket is one row per patch.
        """
        first, second = list(self.first), list(self.second)
        lift, join, last = (cast(nn.Linear, layer) for layer in (first[-1], second[0], second[-1]))
        h = pointwise(first[:-1], patches)
        w1, w2 = join.weight.chunk(2, 1)
        per_patch = F.linear(linear_max(h, lift.weight, lift.bias), w1, F.linear(lift.bias, w2, join.bias))
        joined = F.linear(h, w2 @ lift.weight) + per_patch[..., None, :]
        return linear_max(pointwise(second[1:-1], joined), last.weight, last.bias)


# Transformer layers


def position_mlp(width: int, hidden: int = 128) -> nn.Sequential:
    return mlp(3, hidden, width, activation=nn.GELU)


def token(*shape: int) -> nn.Parameter:
    return nn.Parameter(nn.init.trunc_normal_(torch.empty(shape), std=0.02))


def copies(learned: Tensor, tokens: Tensor, count: int) -> Tensor:
    """A learned token (1, 1, c) -> (b, count, c), to go beside `tokens` (b, any, c) in their precision."""
    return learned.to(tokens.dtype).expand(tokens.shape[0], count, -1)


def initialise(module: nn.Module, scheme: Literal["normal", "xavier", "torch", "position"]) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Linear) and scheme in ("normal", "xavier"):
            if scheme == "normal":
                nn.init.trunc_normal_(layer.weight, std=0.02)
            else:
                nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def amplify(weight: Tensor, gain: float) -> None:
    """Scale initial weights, so that a few coordinates outweigh the many features beside them.

    BatchNorm raises those, still noise, to unit variance, and a short run would not recover the positions under them.
    """
    weight.detach().mul_(gain)


class LayerNorm(nn.LayerNorm):
    """Leaves fp16 as it is. The kernel sums in fp32 anyway, so autocast's copies to fp32 and back buy nothing."""

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype != torch.float16:
            return super().forward(x)
        with torch.autocast("cuda", enabled=False):
            return F.layer_norm(x, self.normalized_shape, self.weight.half(), self.bias.half(), self.eps)


class DropPath(nn.Module):
    """Skip a residual branch for a random share of the clouds."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor) -> Tensor:
        return x * F.dropout(x.new_ones(x.shape[0], 1, 1), self.rate) if self.training and self.rate else x


def drop_rates(last: float, depth: int) -> list[float]:
    return [last * i / max(depth - 1, 1) for i in range(depth)]


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, qkv_bias: bool = False, dropout: float = 0) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.qkv = nn.Linear(width, 3 * width, qkv_bias)
        self.proj = nn.Linear(width, width)

    def project(self, x: Tensor, third: int) -> Tensor:
        bias = None if self.qkv.bias is None else self.qkv.bias.chunk(3)[third]
        return F.linear(x, self.qkv.weight.chunk(3)[third], bias)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, keep: Tensor | None = None, prompts: Tensor | None = None
    ) -> Tensor:
        """`keep` (b, m) marks the keys that are not padding; `prompts` (1 or b, p, c) add keys and values."""
        if query is key is value:
            q, k, v = self.qkv(query).chunk(3, -1)
        else:
            q, k, v = self.project(query, 0), self.project(key, 1), self.project(value, 2)
        if prompts is not None:
            k = torch.cat([self.project(prompts, 1).expand(k.shape[0], -1, -1), k], 1)
            v = torch.cat([self.project(prompts, 2).expand(v.shape[0], -1, -1), v], 1)
        q, k, v = (rearrange(x, "b m (h c) -> b h m c", h=self.heads) for x in (q, k, v))
        mask = None if keep is None else rearrange(keep, "b m -> b 1 1 m")
        heads = attend(q, k, v, mask, self.dropout if self.training else 0)
        return self.proj(rearrange(heads, "b h m c -> b m (h c)"))


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float = 0) -> Tensor:
    if not (q.is_cpu and q.dtype == torch.bfloat16):
        return F.scaled_dot_product_attention(q, k, v, mask, dropout)
    # On CPU, SDPA's bf16 backward takes several times as long as the equation.
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    scores = scores if mask is None else scores.masked_fill(~mask, -torch.inf)
    return F.dropout(scores.softmax(-1), dropout) @ v


class Block(nn.Module):
    """A pre-norm Transformer block."""

    def __init__(self, width: int, heads: int, drop_path: float = 0, qkv_bias: bool = False, eps: float = 1e-5) -> None:
        super().__init__()
        self.norm1, self.norm2 = LayerNorm(width, eps), LayerNorm(width, eps)
        self.attn = Attention(width, heads, qkv_bias)
        self.mlp = mlp(width, 4 * width, width, activation=nn.GELU)
        self.drop = DropPath(drop_path)

    def forward(self, x: Tensor, keep: Tensor | None = None, prompts: Tensor | None = None, last: int = 0) -> Tensor:
        """With `last`, only that many trailing tokens are computed; the others still supply keys and values."""
        if x.dtype != torch.float16:  # bf16 has too few digits for the residual stream, which then stays in fp32
            x = x.to(self.norm1.weight.dtype)
        h = self.norm1(x)
        x, query = (x[:, -last:], h[:, -last:]) if last else (x, h)
        x = x + self.drop(self.attn(query, h, h, keep, None if prompts is None else self.norm1(prompts)))
        return x + self.drop(self.mlp(self.norm2(x)))


class Stack(nn.Module):
    """Blocks with the positions added before every one. The final LayerNorm is the caller's to apply."""

    def __init__(self, width: int, heads: int, drop_paths: Sequence[float]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(width, heads, rate) for rate in drop_paths)

    def forward(self, x: Tensor, position: Tensor, keep: Tensor | None = None, last: int = 0) -> Tensor:
        for block in self.blocks:
            x = block(x + position, keep, last=last if block is self.blocks[-1] else 0)
        return x


def check_mask_ratio(ratio: Sequence[float]) -> None:
    if not (len(ratio) in (1, 2) and 0 < ratio[0] <= ratio[-1] < 1):
        raise InputError("the mask ratio is one number between 0 and 1, or a low and a high one")


class Split(NamedTuple):
    visible: Tensor  # (b, any) indices of patches
    masked: Tensor  # (b, the rest)


def draw_masked(patches: int, ratio: Sequence[float]) -> int:
    """⌊αm⌋ of m patches, with α drawn from a range. It sets shapes, so it is drawn on the host."""
    alpha = ratio[0] + (ratio[-1] - ratio[0]) * float(torch.rand((), device="cpu")) if len(ratio) > 1 else ratio[0]
    return max(int(alpha * patches), 1)


def random_split(centers: Tensor, ratio: Sequence[float], masked: int | None = None) -> Split:
    """Mask a share of the patches (b, m, ...) at random, or exactly `masked` of them."""
    if masked is None:
        masked = draw_masked(centers.shape[1], ratio)
    order = torch.rand(centers.shape[:2], device=centers.device).argsort(1)
    return Split(order[:, masked:], order[:, :masked])


# EdgeConv


class EdgeConv(nn.Module):
    """max over neighbours j of LeakyReLU(norm(W[xⱼ - xᵢ; xᵢ])), without forming the edges.

    W[xⱼ - xᵢ; xᵢ] = W₁xⱼ + (W₂ - W₁)xᵢ. With the BatchNorm folded into W that is uⱼ + vᵢ, and the max moves onto u.
    """

    def __init__(self, inputs: int, outputs: int, groups: int = 0) -> None:
        super().__init__()
        self.linear = nn.Linear(2 * inputs, outputs, bias=False)
        self.norm = nn.GroupNorm(groups, outputs) if groups else BatchNorm(outputs)

    def forward(self, x: Tensor, graph: Tensor) -> Tensor:
        """x (b, n, inputs), graph (b, n, k) -> (b, n, outputs)."""
        w1, w2 = self.linear.weight.chunk(2, 1)
        weight = torch.cat([w1, w2 - w1], 1)  # of [xⱼ; xᵢ]
        if foldable(self.norm):
            u, v = self.halves(x, *fold_norm(weight, self.norm, edge_moments(x, graph) if self.norm.training else None))
            return F.leaky_relu(neighbour_max(u, graph) + v, 0.2)

        # Any other norm sees the edges. The tokenizer's GroupNorm has only four to a point.
        u, v = self.halves(x, weight)
        edges = fps_knn.gather(u, graph) + v[:, :, None]
        edges = group_norm(self.norm, edges) if isinstance(self.norm, nn.GroupNorm) else pointwise([self.norm], edges)
        return F.leaky_relu(max_pool(edges).to(u.dtype), 0.2)

    @staticmethod
    def halves(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """u and v."""
        w1, w2 = weight.chunk(2, 1)
        if x.shape[-1] != 3:
            return F.linear(x, w1), F.linear(x, w2, bias)
        # Coordinates: under autocast, rounding u and v would swamp xⱼ - xᵢ.
        u, v = (fps_knn.product(x.to(w.dtype), w.T.expand(x.shape[0], -1, -1)) for w in (w1, w2))
        return u, v if bias is None else v + bias


# Encoders


class LocalFeatures(NamedTuple):
    positions: Tensor  # (b, m, 3): patch centres, or points
    features: Tensor  # (b, m, c)


class Encoder(nn.Module):
    """forward: clouds (b, n, 3) -> features (b, dim). Unless a subclass has its own, it max-pools `local_features`."""

    unread: tuple[str, ...] = ()  # sizes of the config that mean nothing to it; their flags are refused
    on_patches = False  # it attends over patches, which a pretext task can mask
    coarsening = 1  # patch centres of its first scale for each of its last

    def __init__(self, config: EncoderConfig, dim: int) -> None:
        super().__init__()
        self.config, self.dim = config, dim

    @classmethod
    def check(cls, config: EncoderConfig) -> None:
        """Refuse sizes that it cannot be built with."""
        if cls.on_patches and config.width % config.heads:
            raise InputError(f"a width of {config.width} does not divide into {config.heads} heads")
        if cls.on_patches and config.patches < 2:
            raise InputError(f"{config.points} points at a stride of {config.stride} leave fewer than two patches")

    def local_features(self, points: Tensor) -> LocalFeatures:
        raise NotImplementedError(f"{type(self).__name__} has no local_features")

    def forward(self, points: Tensor) -> Tensor:
        return max_pool(self.local_features(points).features)


class Transformer(Encoder):
    """The standard Transformer on FPS + kNN patches (Point-DAE, Eq. 8-9)."""

    on_patches = True

    def __init__(self, config: EncoderConfig) -> None:
        width = config.width
        super().__init__(config, width if config.pooling == "sum" else 2 * width)
        self.embed = PatchEmbed.of_points(config.embed_width, width)
        self.position = position_mlp(width)
        self.stack = Stack(width, config.heads, drop_rates(config.drop_path, config.depth))
        self.norm = LayerNorm(width)
        if config.class_token:
            self.cls_token, self.cls_position = token(1, 1, width), token(1, 1, width)
        initialise(self, config.init)

    def group(self, points: Tensor) -> fps_knn.Groups:
        return fps_knn.group(points, self.config.centers(points.shape[1]), self.config.neighbours)

    def attend(self, centers: Tensor, tokens: Tensor) -> Tensor:
        """(b, m, c) embedded patches -> encoded tokens, behind the class token if there is one."""
        position = self.position(centers)
        if self.config.class_token:
            tokens = torch.cat([copies(self.cls_token, tokens, 1), tokens], 1)
            position = torch.cat([copies(self.cls_position, position, 1), position], 1)
        return self.norm(self.stack(tokens, position))

    def encode(self, centers: Tensor, patches: Tensor) -> Tensor:
        """One token (b, m, c) for each patch given."""
        return self.attend(centers, self.embed(patches))[:, -centers.shape[1] :]

    def local_features(self, points: Tensor) -> LocalFeatures:
        centers, patches = self.group(points).cut(points)
        return LocalFeatures(centers, self.encode(centers, patches))

    def forward(self, points: Tensor) -> Tensor:
        return pool(self.local_features(points).features, self.config.pooling)


class Slots(NamedTuple):
    """One scale's visible tokens. Clouds have different numbers of them, so they repeat up to a fixed length."""

    tokens: Tensor  # (b, slots) indices
    real: Tensor  # (b, slots): false for the repeats


class Encoded(NamedTuple):
    """One scale's output."""

    tokens: Tensor  # (b, m, c), zero where masked
    seen: Tensor  # (b, m)


class Hierarchical(Encoder):
    """Point-M2AE's Transformer: three scales, each grouped from the centres of the one before."""

    on_patches, coarsening = True, 8

    def __init__(self, config: EncoderConfig) -> None:
        self.widths = widths = [config.width, 2 * config.width, 4 * config.width]
        super().__init__(config, widths[-1])
        rates, depth = drop_rates(config.drop_path, 3 * config.depth), config.depth
        self.embeds = nn.ModuleList([PatchEmbed.of_points(config.embed_width, widths[0])])
        self.embeds.extend(PatchEmbed(c, c, c, 2 * c, 2 * c) for c in widths[:-1])
        self.positions = nn.ModuleList(position_mlp(c, c) for c in widths)
        self.stacks = nn.ModuleList(Stack(c, config.heads, rates[i * depth :][:depth]) for i, c in enumerate(widths))
        self.norms = nn.ModuleList(LayerNorm(c) for c in widths)
        initialise(self, config.init)
        if config.init == "position":
            for scale in range(3):
                amplify(self.get_parameter(f"embeds.{scale}.second.3.weight"), 0.1)
                amplify(self.get_parameter(f"positions.{scale}.0.weight"), 5)

    def group(self, points: Tensor) -> list[fps_knn.Groups]:
        """At paper size: 512, 256 and 64 centres with 16, 8 and 8 members."""
        scales, k = [], self.config.neighbours
        for stride, members in (self.config.stride, k), (2, max(k // 2, 1)), (4, max(k // 2, 1)):
            scales.append(fps_knn.group(points, max(int(points.shape[1] / stride), 1), members))
            points = fps_knn.gather(points, scales[-1].centers)
        return scales

    @staticmethod
    def spread_mask(scales: list[fps_knn.Groups], visible: Tensor) -> list[Slots]:
        """Multi-scale masking: a token is visible iff it belongs to a visible token of the next scale."""
        levels = [Slots(visible, torch.ones_like(visible, dtype=torch.bool))]
        for coarse, fine in itertools.pairwise(reversed(scales)):
            members = coarse.pick(levels[-1].tokens).members.flatten(1)
            seen = torch.zeros_like(fine.centers, dtype=torch.bool).scatter(1, members, True)
            slots = torch.arange(min(members.shape[1], seen.shape[1]), device=seen.device)
            levels.append(Slots(fps_knn.cycle_kept(seen, len(slots)), slots < seen.sum(1, keepdim=True)))
        return levels[::-1]

    def encode(self, points: Tensor, scales: list[fps_knn.Groups], visible: Tensor | None = None) -> list[Encoded]:
        """From fine to coarse. `visible` (b, any) indexes the coarse scale."""
        levels = None if visible is None else self.spread_mask(scales, visible)
        outputs, tokens = [], None
        for i, groups in enumerate(scales):
            # Encode the visible patches: of points at first, then of the finer scale's tokens.
            shown = groups if levels is None else groups.pick(levels[i].tokens)
            centers, patches = shown.cut(points)
            members = patches if tokens is None else fps_knn.gather(tokens, shown.members)
            real = None if levels is None else levels[i].real
            tokens = self.stacks[i](self.embeds[i](members), self.positions[i](centers), real)

            # Put them back in their places among all the scale's tokens.
            seen = torch.ones_like(groups.centers, dtype=torch.bool)
            if levels is not None:
                tokens = scatter_tokens(tokens.where(levels[i].real[..., None], 0), levels[i].tokens, seen.shape[1])
                seen = torch.zeros_like(seen).scatter(1, levels[i].tokens, True)
            outputs.append(Encoded(self.norms[i](tokens).where(seen[..., None], 0), seen))
            points = fps_knn.gather(points, groups.centers)
        return outputs

    def local_features(self, points: Tensor) -> LocalFeatures:
        scales, centers = self.group(points), points
        for groups in scales:
            centers = fps_knn.gather(centers, groups.centers)
        return LocalFeatures(centers, self.encode(points, scales)[-1].tokens)

    def forward(self, points: Tensor) -> Tensor:
        return pool(self.local_features(points).features, "sum")


def scatter_tokens(tokens: Tensor, index: Tensor, count: int) -> Tensor:
    """Add tokens (b, m, c) into rows `index` (b, m) of a zero (b, count, c)."""
    rows = tokens.new_zeros(len(tokens), count, tokens.shape[-1])
    return rows.scatter_add(1, index[..., None].expand_as(tokens), tokens)


class DGCNN(Encoder):
    """Four EdgeConvs, each on the kNN graph of its own input, joined and max-pooled."""

    unread = ("depth", "heads", "stride")

    def __init__(self, config: EncoderConfig) -> None:
        widths = [config.width * i for i in (1, 1, 2, 4)]
        super().__init__(config, 16 * config.width)
        self.convs = nn.ModuleList(EdgeConv(i, o) for i, o in itertools.pairwise([3, *widths]))
        self.linear = nn.Linear(sum(widths), self.dim, bias=False)
        self.norm = BatchNorm(self.dim)

    def stages(self, points: Tensor) -> Tensor:
        x, stages = points, []
        for conv in self.convs:
            x = conv(x, fps_knn.knn(x, x, self.config.neighbours))
            stages.append(x)
        return torch.cat([stage.to(x.dtype) for stage in stages], -1)

    def local_features(self, points: Tensor) -> LocalFeatures:
        return LocalFeatures(points, F.leaky_relu(pointwise([self.linear, self.norm], self.stages(points)), 0.2))

    def forward(self, points: Tensor) -> Tensor:
        """The max of `local_features`, with the norm folded into the Linear and the LeakyReLU after the max."""
        if not foldable(self.norm):
            return super().forward(points)
        z = self.stages(points)
        moments = row_moments(z) if self.norm.training else None
        return F.leaky_relu(linear_max(z, *fold_norm(self.linear.weight, self.norm, moments)), 0.2)


class TNet(nn.Module):
    """Multiplies its input by a matrix predicted from it."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.points = normed_mlp(channels, width, 2 * width, 16 * width, bias=True)
        self.matrix = mlp(16 * width, 8 * width, 4 * width, channels**2, norm=True)

    def forward(self, x: Tensor) -> Tensor:
        return x + x @ rearrange(self.matrix(max_pool(self.points(x))), "b (i o) -> b i o", i=x.shape[-1])


class PointNet(Encoder):
    """The same MLP on every point, max-pooled."""

    unread = ("depth", "heads", "stride", "neighbours")

    def __init__(self, config: EncoderConfig) -> None:
        width = config.width
        super().__init__(config, 16 * width)
        self.layers = nn.Sequential(
            TNet(3, width) if config.tnets else nn.Identity(),
            normed_mlp(3, width, bias=True),
            TNet(width, width) if config.tnets else nn.Identity(),
            mlp(width, 2 * width, self.dim, norm=True),
            BatchNorm(self.dim),
        )

    def local_features(self, points: Tensor) -> LocalFeatures:
        turn_points, first, turn_features, *rest = self.layers
        return LocalFeatures(points, pointwise(rest, turn_features(first(turn_points(points)))))


class SetAbstraction(nn.Module):
    """PointNet++'s layer: an MLP on [offset; feature] of each centre's neighbours, then their max."""

    def __init__(self, widths: Sequence[int], neighbours: int, radius: float | None = None) -> None:
        super().__init__()
        self.layers = normed_mlp(3 + widths[0], *widths[1:])
        self.neighbours, self.radius = neighbours, radius

    def forward(self, points: Tensor, features: Tensor | None, count: int) -> LocalFeatures:
        groups = fps_knn.group(points, max(count, 1), self.neighbours, self.radius)
        centers, x = groups.cut(points)
        if features is not None:
            x = torch.cat([x.to(features.dtype), fps_knn.gather(features, groups.members)], -1)
        return LocalFeatures(centers, max_pool(self.layers(x)))


class PointNet2(Encoder):
    """PointNet++ with single-scale grouping. Its centre counts are fixed by the config, as its radii are."""

    unread = ("depth", "heads")

    def __init__(self, config: EncoderConfig) -> None:
        w, k = config.width, config.neighbours
        super().__init__(config, 16 * w)
        self.fine = SetAbstraction([0, w, w, 2 * w], k, radius=0.2)
        self.coarse = SetAbstraction([2 * w, 2 * w, 2 * w, 4 * w], 2 * k, radius=0.4)
        self.whole = normed_mlp(3 + 4 * w, 4 * w, 8 * w, 16 * w)
        if config.init == "position":
            amplify(self.get_parameter("whole.0.weight")[:, :3], 30)

    def local_features(self, points: Tensor) -> LocalFeatures:
        count = self.config.centers(self.config.points)
        points, features = self.coarse(*self.fine(points, None, count), count // 4)
        return LocalFeatures(points, on_concat(self.whole, points, features))


class VectorAttention(nn.Module):
    """Point Transformer's block: Σⱼ softmaxⱼ(γ(kⱼ - qᵢ + δ)) ⊙ (vⱼ + δ) over neighbours, δ from their offsets."""

    def __init__(self, width: int, neighbours: int) -> None:
        super().__init__()
        self.neighbours = neighbours
        self.before = normed_mlp(width, width)
        self.qkv = nn.Linear(width, 3 * width)
        self.delta = mlp(3, 3, width, norm=True)
        self.gamma = Pointwise(BatchNorm(width), nn.ReLU(), mlp(width, width // 8, width // 8, norm=True))
        self.after = Pointwise(BatchNorm(width), nn.ReLU(), nn.Linear(width, width, bias=False), BatchNorm(width))

    def forward(self, points: Tensor, x: Tensor) -> Tensor:
        graph = fps_knn.knn(points, points, min(self.neighbours, points.shape[1]))
        q, k, v = self.qkv(self.before(x)).chunk(3, -1)
        delta = self.delta(fps_knn.gather(points, graph) - points[:, :, None])
        weights = self.gamma(fps_knn.gather(k, graph) - q[:, :, None] + delta).softmax(2)
        values = rearrange(fps_knn.gather(v, graph) + delta, "b n k (h c) -> b n k h c", h=8)
        return F.relu(x + self.after(reduce(weights[..., None, :] * values, "b n k h c -> b n (h c)", "sum")))


class PointTransformer(Encoder):
    """Five stages of one block each; every stage after the first keeps a quarter of the points."""

    unread = ("depth", "heads", "stride")

    def __init__(self, config: EncoderConfig) -> None:
        widths, k = [config.width * 2**i for i in range(5)], config.neighbours
        super().__init__(config, widths[-1])
        self.stem = normed_mlp(3, widths[0])
        self.downs = nn.ModuleList(SetAbstraction(pair, k) for pair in itertools.pairwise(widths))
        self.blocks = nn.ModuleList(VectorAttention(c, k if i else max(k // 2, 1)) for i, c in enumerate(widths))

    @classmethod
    def check(cls, config: EncoderConfig) -> None:
        if config.width % 8:
            raise InputError(f"{config.encoder} needs a width that is a multiple of 8")

    def local_features(self, points: Tensor) -> LocalFeatures:
        first, *blocks = self.blocks
        x = first(points, self.stem(points))
        for down, block in zip(self.downs, blocks, strict=True):
            points, x = down(points, x, max(points.shape[1] // 4, self.config.coarsest))
            x = block(points, x)
        return LocalFeatures(points, x)

    def forward(self, points: Tensor) -> Tensor:
        features = self.local_features(points).features
        return max_pool(features) if self.config.pooling == "max" else features.mean(1)


class PerPoint(NamedTuple):
    features: Tensor  # (b, n, dim), which are pooled
    stages: list[Tensor]  # each (b, n, its width)


class PointNetSeg(Encoder):
    """The PointNet that Point-DAE segments with: five layers, all of which its head reads."""

    unread = ("depth", "heads", "stride", "neighbours")

    def __init__(self, config: EncoderConfig) -> None:
        self.widths = [config.width * i for i in (1, 2, 2, 8, 32)]
        super().__init__(config, self.widths[-1])
        pairs = itertools.pairwise([3, *self.widths])
        self.layers = nn.ModuleList(Pointwise(nn.Linear(i, o), BatchNorm(o)) for i, o in pairs)

    def per_point(self, points: Tensor) -> PerPoint:
        stages: list[Tensor] = []
        for layer in self.layers:
            stages.append(layer(stages[-1].relu() if stages else points))
        return PerPoint(stages[-1], stages)

    def local_features(self, points: Tensor) -> LocalFeatures:
        return LocalFeatures(points, self.per_point(points).features)


class DGCNNSeg(Encoder):
    """The DGCNN that Point-DAE segments with. Its first two stages have a second layer, which needs the edges."""

    unread = ("depth", "heads", "stride")

    def __init__(self, config: EncoderConfig) -> None:
        w = config.width
        super().__init__(config, 16 * w)
        self.widths = [w, w, w]
        self.deep = nn.ModuleList(normed_mlp(2 * c, w, w, slope=0.2) for c in (3, w))
        self.conv = EdgeConv(w, w)
        self.join = normed_mlp(3 * w, self.dim, slope=0.2)

    def per_point(self, points: Tensor) -> PerPoint:
        x, stages = points, []
        for layers in self.deep:
            own = x[:, :, None]
            neighbours = fps_knn.gather(x, fps_knn.knn(x, x, self.config.neighbours))
            x = max_pool(on_concat(layers.children(), own, neighbours - own))
            stages.append(x)
        stages.append(self.conv(x, fps_knn.knn(x, x, self.config.neighbours)))
        return PerPoint(self.join(torch.cat(stages, -1)), stages)

    def local_features(self, points: Tensor) -> LocalFeatures:
        return LocalFeatures(points, self.per_point(points).features)


class DetrLayer(nn.Module):
    """3DETR's pre-norm layer: self-attention, in the decoder cross-attention, and a ReLU feed-forward."""

    def __init__(self, width: int, heads: int, hidden: int, dropout: float, cross: bool = False) -> None:
        super().__init__()
        attentions = 2 if cross else 1
        self.attns = nn.ModuleList(Attention(width, heads, True, dropout) for _ in range(attentions))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(attentions + 1))
        self.mlp = mlp(width, hidden, width, activation=lambda: nn.Sequential(nn.ReLU(), nn.Dropout(dropout)))
        self.drop = nn.Dropout(dropout)
        initialise(self, "xavier")

    def forward(self, x: Tensor, position: Tensor | None = None, memory: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """Positions join queries and keys, never values. `memory` is the cross-attention's keys and values."""
        x = x.to(next(self.parameters()).dtype)  # under autocast, the residual stream stays in fp32
        h = self.norms[0](x)
        placed = h if position is None else h + position
        x = x + self.drop(self.attns[0](placed, placed, h))
        if memory:
            x = x + self.drop(self.attns[1](self.norms[1](x) + position, *memory))
        return x + self.drop(self.mlp(self.norms[-1](x)))


class DetrEncoder(Encoder):
    """3DETR's encoder: one set abstraction, then Transformer layers with no position embedding."""

    on_patches = True

    def __init__(self, config: EncoderConfig) -> None:
        w = config.width
        super().__init__(config, w)
        self.embed = normed_mlp(3, w // 4, w // 2, w)
        layers = (DetrLayer(w, config.heads, w // 2, config.dropout) for _ in range(config.depth))
        self.layers = nn.Sequential(*layers)
        for layer in self.embed:
            if isinstance(layer, nn.Linear):
                nn.init.kaiming_normal_(layer.weight)

    def group(self, points: Tensor) -> fps_knn.Groups:
        return fps_knn.group(points, self.config.patches, self.config.neighbours, self.config.radius)

    def encode(self, centers: Tensor, patches: Tensor) -> Tensor:
        return self.layers(max_pool(self.embed(patches / self.config.radius)))

    def local_features(self, points: Tensor) -> LocalFeatures:
        centers, patches = self.group(points).cut(points)
        return LocalFeatures(centers, self.encode(centers, patches))

    def forward(self, points: Tensor) -> Tensor:
        return pool(self.local_features(points).features, "sum")


class Architecture(NamedTuple):
    build: type[Encoder]
    paper: EncoderConfig  # its sizes in the papers


ENCODERS |= {
    entry.paper.encoder: entry
    for entry in [
        Architecture(Transformer, EncoderConfig("transformer")),
        Architecture(DGCNN, EncoderConfig("dgcnn", width=64, neighbours=20)),
        Architecture(PointNet, EncoderConfig("pointnet", width=64)),
        Architecture(PointNet2, EncoderConfig("pointnet2", width=64, neighbours=32, stride=2)),
        Architecture(PointTransformer, EncoderConfig("point_transformer", width=32, neighbours=16)),
        Architecture(Hierarchical, EncoderConfig("hierarchical", 2048, width=96, depth=5, neighbours=16, stride=4)),
        Architecture(PointNetSeg, EncoderConfig("pointnet_seg", width=64)),
        Architecture(DGCNNSeg, EncoderConfig("dgcnn_seg", width=64, neighbours=20)),
        Architecture(DetrEncoder, EncoderConfig("detr", 20_000, 256, 3, heads=4, neighbours=64, stride=20_000 / 2048)),
    ]
}
PAPER_ENCODERS = {name: entry.paper for name, entry in ENCODERS.items()}


def build_encoder(config: EncoderConfig) -> Encoder:
    if config.encoder not in ENCODERS:
        raise InputError(f"there is no encoder {config.encoder!r} in models.py, which has {', '.join(ENCODERS)}")
    return ENCODERS[config.encoder].build(config)  # type: ignore[call-arg]


# Fast forms of the max


def winners(x: Tensor) -> Tensor:
    """(..., k, c) -> (..., c): the argmax over k. On CPU, image pooling finds it four times as fast."""
    return _pooled_winners(x.detach()) if x.is_cpu else x.argmax(-2)


@fps_knn.operator(lambda x: (*x.shape[:-2], x.shape[-1]))
def _pooled_winners(x: Tensor) -> Tensor:
    image = rearrange(x, "... k c -> (...) c 1 k")
    return F.max_pool2d(image, image.shape[2:], return_indices=True)[1].view(*x.shape[:-2], -1).contiguous()


def max_pool(x: Tensor) -> Tensor:
    """(..., k, c) -> (..., c). Backward keeps the winners' indices, not x."""
    if fps_knn.exporting() or not x.requires_grad:
        return x.amax(-2)
    if not x.is_cpu:
        return x.max(-2).values
    rows, c = rearrange(x, "... k c -> (...) (k c)"), x.shape[-1]
    return fps_knn.gather(rows, winners(x).view(-1, c) * c + torch.arange(c)).view(*x.shape[:-2], c)


def reverse(index: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """The flat places in `index` that name row 0, then those that name row 1, ... and where each of the n lists starts.

    `F.embedding_bag` sums over such lists, which gives a gather's gradient without a scatter.
    """
    rows, places = index.flatten().sort(stable=True)
    return places, torch.searchsorted(rows, torch.arange(n, device=index.device))


class LinearMax(torch.autograd.Function):
    """(b, k, inputs), W -> the max over k of Wx. One row wins each channel, so backward reads that row alone."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        y = F.linear(x, weight)
        best = winners(y)
        ctx.save_for_backward(x, weight, fps_knn.flat_index(best, x.shape[1]))
        return y.gather(1, best[:, None])[:, 0].to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, weight, best = ctx.saved_tensors
        rows = x.flatten(0, 1)
        places, starts = reverse(best, len(rows))
        shares = gradient.flatten()[places]
        of_rows = F.embedding_bag(places % len(weight), weight, starts, mode="sum", per_sample_weights=shares)
        return of_rows.view_as(x), F.embedding_bag(best.T, rows, mode="sum", per_sample_weights=gradient.T)


def linear_max(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """max_pool(linear(x)). In half precision, dense products beat the sparse gradient unless k is large."""
    sparse = x.dtype.itemsize > 2 or x.shape[-2] >= 256
    if sparse and torch.is_grad_enabled() and not fps_knn.exporting():
        peak = LinearMax.apply(x.flatten(0, -3), weight.to(x.dtype)).unflatten(0, x.shape[:-2])
    else:
        peak = max_pool(F.linear(x, weight))
    return peak + bias.to(peak.dtype)


def neighbour_max(x: Tensor, graph: Tensor) -> Tensor:
    """(b, n, c) -> each point's maximum over its neighbours (b, n, k)."""
    if fps_knn.exporting():
        return max_pool(fps_knn.gather(x, graph))
    return x.gather(1, _best_neighbours(x.detach(), graph)) if x.is_cpu else bag_max(x, graph)


@fps_knn.operator(lambda x, graph: x.shape)
def _best_neighbours(x: Tensor, graph: Tensor) -> Tensor:
    """For each point and channel. Edges exist a chunk at a time, in cache, and never for backward."""

    def best(values: Tensor, index: Tensor) -> Tensor:
        return index.gather(2, winners(fps_knn.gather(values, index)))

    return fps_knn.in_chunks(best, graph[0].numel() * x.shape[-1], x, graph)


def bag_max(x: Tensor, graph: Tensor) -> Tensor:
    """`neighbour_max` as one operation, which on CUDA has no gradient in bf16."""
    rows = (x.float() if x.dtype == torch.bfloat16 and x.requires_grad else x).flatten(0, 1)
    bags = fps_knn.flat_index(graph, x.shape[1]).flatten(0, 1)
    return F.embedding_bag(bags, rows, mode="max").view_as(x).to(x.dtype)


# Fast forms of BatchNorm: it folds into the Linear before it


class Moments(NamedTuple):
    """Of a Linear's input rows."""

    mean: Tensor  # (c,)
    covariance: Tensor  # (c, c)
    rows: int


def foldable(norm: nn.Module) -> TypeGuard[BatchNorm]:
    """Any other norm, such as a SyncBatchNorm, has to be called on every row."""
    return type(norm) is BatchNorm and norm.affine and norm.track_running_stats


def fold_norm(weight: Tensor, norm: BatchNorm, moments: Moments | None) -> tuple[Tensor, Tensor]:
    """W' and b' such that norm(Wz) = W'z + b'. A norm in training needs z's moments, μ and Σ.

    Wz has the mean Wμ and the variance diag(WΣWᵀ), so the norm never needs to see it.
    """
    w, running_mean, running_var = fps_knn.at_least_fp32(weight), norm.running_mean, norm.running_var
    assert running_mean is not None and running_var is not None and norm.num_batches_tracked is not None
    mean, variance = running_mean, running_var
    if moments is not None:
        mean = (w * moments.mean).sum(1)
        variance = (w * fps_knn.product(w[None], moments.covariance[None])[0]).sum(1).clamp(min=0)
        with torch.no_grad():  # as the norm itself would
            norm.num_batches_tracked.add_(1)
            rate = 1 / norm.num_batches_tracked.to(w.dtype) if norm.momentum is None else norm.momentum
            running_mean += rate * (mean - running_mean)
            running_var += rate * (variance * moments.rows / (moments.rows - 1) - running_var)
    gain = norm.weight * (fps_knn.at_least_fp32(variance) + norm.eps).rsqrt()
    return (gain[:, None] * w).to(weight.dtype), (norm.bias - gain * mean).to(weight.dtype)


class Gram(torch.autograd.Function):
    """z (b, n, c) -> E[zzᵀ] over its rows. That is symmetric, so its gradient is one product, not two."""

    @staticmethod
    def forward(ctx: Any, z: Tensor) -> Tensor:
        ctx.save_for_backward(z)
        per_cloud = fps_knn.product(z.mT, z, 1 / z.shape[1])  # a sum over all rows would overflow in fp16
        return per_cloud.mean(0, dtype=torch.promote_types(z.dtype, torch.float32))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (z,) = ctx.saved_tensors
        b, n, _ = z.shape
        return fps_knn.product(z, (gradient + gradient.T).to(z.dtype).expand(b, -1, -1), 1 / (b * n))


def row_moments(z: Tensor) -> Moments:
    mean = z.mean((0, 1))
    return Moments(mean, Gram.apply(z - mean.detach()), z.shape[0] * z.shape[1])


class NeighbourMean(torch.autograd.Function):
    """Rows (n, c) averaged over neighbours (n, k). Its gradient is the same sum, along the reversed edges."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, graph: Tensor) -> Tensor:
        ctx.save_for_backward(graph)
        return F.embedding_bag(graph, rows, mode="mean")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (graph,) = ctx.saved_tensors
        n, k = graph.shape
        places, starts = reverse(graph, n)
        return F.embedding_bag(places // k, gradient / k, starts, mode="sum"), None


def edge_moments(x: Tensor, graph: Tensor) -> Moments:
    """Of [xⱼ; xᵢ] over all edges j -> i, from sums over points alone.

    E[xⱼxᵢᵀ] = E[x̄ᵢxᵢᵀ], with x̄ᵢ the mean of i's neighbours. In E[xⱼxⱼᵀ], j counts as often as it is a neighbour.
    """
    b, n, k = graph.shape
    origin = fps_knn.at_least_fp32(x.detach().mean((0, 1)))
    x = x - origin  # in fp32 from here: xⱼ - xᵢ has a far smaller variance than either

    edges = rearrange(graph, "b n k -> b (n k) 1")
    counts = x.new_zeros(b, n, 1).scatter_add(1, edges, x.new_ones(()).expand(edges.shape))
    x_bar = NeighbourMean.apply(x.flatten(0, 1), fps_knn.flat_index(graph, n).flatten(0, 1)).view_as(x)
    jj, ji, ii = Gram.apply(x * (counts / k).sqrt()), fps_knn.product(x_bar.mT, x).mean(0) / n, Gram.apply(x)
    second = torch.cat([torch.cat([jj, ji], 1), torch.cat([ji.T, ii], 1)])
    mean = torch.cat([x_bar.mean((0, 1)), x.mean((0, 1))])
    return Moments(mean + origin.repeat(2), second - mean[:, None] * mean, b * n * k)


# Checkpoints

Fields = dict[str, Any]  # a config as `dataclasses.asdict` gives it


class Checkpoint(TypedDict, total=False):
    """What checkpoint.pt holds: tensors and plain values. A run has the fields that apply to it."""

    format: int
    weights: dict[str, Tensor]
    settings: Fields  # as in the run's settings.json
    method: str  # the pretext task, or whose recipe fine-tuned it
    encoder: Fields
    # The config of what was trained around the encoder, or of a tokenizer, which has none
    model: Fields
    classifier: Fields
    segmenter: Fields
    detector: Fields
    tokenizer: Fields
    classes: list[str]
    # How its clouds were prepared
    normalized: bool
    up_axis: str
    usual_axes: list[str]  # of its files' formats; empty for an official set
    columns: list[str]
    # What it and its ancestors trained on
    trained_on: Tensor  # (clouds, 8): a mark of each cloud
    unrecorded: list[Fields]  # sets whose clouds release 0.2.0 did not record
    training: Fields  # the optimiser's state and the log, until the run has finished


def read_tensors(path: Path) -> object:
    """torch.load that admits tensors and plain containers only, so a file cannot run code."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(f"{path}: refused, since it is damaged or holds more than tensors and plain values") from None
    except (RuntimeError, EOFError, KeyError, IndexError, ValueError):
        raise InputError(f"{path}: not a PyTorch file, or cut off") from None


def load_checkpoint(run: str | Path) -> Checkpoint:
    """Read a RUN folder's checkpoint, or that file itself."""
    path = Path(run) / "checkpoint.pt" if Path(run).is_dir() else Path(run)
    if not path.is_file():
        raise InputError(f"{path}: no such checkpoint")
    checkpoint = read_tensors(path)
    if not isinstance(checkpoint, dict) or "format" not in checkpoint:
        raise InputError(f"{path}: not a point-ssl checkpoint (convert.py imports the authors' files)")
    if checkpoint["format"] != FORMAT:
        raise InputError(f"{path}: checkpoint format {checkpoint['format']} needs a newer point-ssl")
    return cast(Checkpoint, checkpoint)


def weights_under(prefix: str, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}


def restore(wrap: Callable[..., Model], config: object, checkpoint: Checkpoint) -> Model:
    """`wrap(encoder, config)` with a checkpoint's encoder and all its weights, in eval mode."""
    model = wrap(build_encoder(EncoderConfig(**checkpoint["encoder"])), config)
    model.load_state_dict(checkpoint["weights"])
    return model.eval()


def load_encoder(run: str | Path | Checkpoint) -> Encoder:
    """The trained encoder of a RUN folder (or of a loaded checkpoint), on the CPU, in eval mode."""
    checkpoint = run if isinstance(run, dict) else load_checkpoint(run)
    if "encoder" not in checkpoint:
        raise InputError("that checkpoint is a tokenizer, which has no encoder")
    encoder = build_encoder(EncoderConfig(**checkpoint["encoder"]))
    encoder.load_state_dict(weights_under("encoder.", checkpoint["weights"]))
    return encoder.eval()
