"""Point-cloud geometry: farthest point sampling, neighbours, patches, interpolation and Chamfer distance.

Copy this file alone. It needs torch, numpy and einops; with Triton installed, CUDA tensors take the kernels at its end.

Shapes: b clouds, n points, m queries or centres, k neighbours, c channels. Searches return indices and carry no
gradient; what is gathered with those indices does. Everything runs in at least fp32, also under autocast.
"""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Callable
from functools import partial, reduce, wraps
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import einsum, rearrange
from torch import Tensor

try:
    import triton
    import triton.language as tl
except ImportError:
    triton = None

OLD_TORCH = torch.__version__ < "2.13"  # 2.10 claims to be exporting whenever it compiles


class InputError(ValueError):
    """What the user gave cannot be used. A command prints this as one line, and any other error with its traceback."""


def exporting() -> bool:
    """Whether torch.export or ONNX is tracing. They get plain torch operations, with no loop over the batch."""
    if OLD_TORCH and torch.compiler.is_dynamo_compiling():
        return False
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def at_least_fp32(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def matmul_fp32(a: Tensor, b: Tensor) -> Tensor:
    """a @ b for a short inner axis, such as xyz, spelt so that autocast leaves it alone."""
    return reduce(torch.add, (a[..., i, None] * b[..., None, i, :] for i in range(a.shape[-1])))


def product(a: Tensor, b: Tensor, scale: float = 1) -> Tensor:
    """scale · a @ b for (b, m, c) and (b, c, n), in their own precision: autocast leaves in-place products alone."""
    return a.new_empty(*a.shape[:2], b.shape[2]).baddbmm_(a, b, beta=0, alpha=scale)


def chunk_size(x: Tensor) -> int:
    """How many numbers a temporary may hold: a CPU wants them in cache, a GPU wants few launches."""
    return 2**19 if x.is_cpu else 2**26


def in_chunks(function: Callable[..., Tensor], size: int, *batches: Tensor) -> Tensor:
    """function(*batches), a few clouds at a time, where each cloud needs a temporary of `size` numbers."""
    clouds = max(chunk_size(batches[0]) // size, 1)
    if exporting() or clouds >= len(batches[0]):
        return function(*batches)
    return torch.cat([function(*chunks) for chunks in zip(*(x.split(clouds) for x in batches), strict=True)])


# Searches

Search = Callable[..., Tensor]  # tensors and counts -> indices


def operator(shape: Callable[..., tuple[int, ...]]) -> Callable[[Search], Search]:
    """Makes a search one operator, whose result has this shape. torch.compile then calls it as it is, and on CUDA
    its kernel may take its place."""

    def wrap(search: Search) -> Search:
        op = torch.library.custom_op(f"point_ssl::{search.__name__}", search, mutates_args=())
        op.register_fake(lambda x, *rest: x.new_empty(shape(x, *rest), dtype=torch.long))
        op.register_kernel("cuda")(lambda *arguments: faster_of(search, *arguments))

        @wraps(search)
        def call(x: Tensor, *rest: Tensor | int) -> Tensor:
            direct = exporting() or (x.is_cpu and not torch.compiler.is_compiling())
            return search(x, *rest) if direct else op(x, *rest)

        return call

    return wrap


def _coordinate_distances(query: Tensor, points: Tensor) -> Tensor:
    """Squared, (b, m, n). Plain differences stay exact for tiny clouds and far from the origin."""
    qs = rearrange(query, "b m c -> c b m 1").contiguous()
    ps = rearrange(points, "b n c -> c b 1 n").contiguous()
    total = (qs[0] - ps[0]).square_()
    for q, p in zip(qs[1:], ps[1:], strict=True):
        difference = q - p
        total.addcmul_(difference, difference)
    return total


def _feature_factors(query: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """|q - p|² = -2 [q; |q|²; 1] · [p; -½; -½|p|²], so all distances are one product. Centring keeps them accurate."""
    origin = at_least_fp32(points.detach().mean(1, keepdim=True))
    p = points.detach() - origin
    q = p if query is points else query.detach() - origin
    qq, pp = (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() for x in (q, p))
    return torch.cat([q, qq, torch.ones_like(qq)], -1), torch.cat([p, torch.full_like(pp, -0.5), -0.5 * pp], -1)


def _search(query: Tensor, points: Tensor, pick: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `pick` to the rows of the matrix of squared distances, holding only a chunk of it at a time."""
    features = points.shape[-1] > 3
    query, points = _feature_factors(query, points) if features else (_plain(query), _plain(points))
    rows = max(chunk_size(points) // points.shape[1], 1)

    def search_clouds(queries: Tensor, p: Tensor) -> Tensor:
        parts = queries.split(rows, 1) if rows < queries.shape[1] else [queries]
        found = [pick(product(q, p.transpose(1, 2), -2) if features else _coordinate_distances(q, p)) for q in parts]
        return torch.cat(found, 1) if len(found) > 1 else found[0].contiguous()

    return in_chunks(search_clouds, query.shape[1] * points.shape[1], query, points)


def _plain(points: Tensor) -> Tensor:
    return at_least_fp32(points.detach())


def arg_extreme(values: Tensor, largest: bool) -> Tensor:
    """(..., n) -> (..., 1), the first of equals. On CPU, NumPy finds it six times as fast."""
    if exporting() or not values.is_cpu:
        return values.argmax(-1, keepdim=True) if largest else values.argmin(-1, keepdim=True)
    array = values.numpy()
    return torch.from_numpy(array.argmax(-1, keepdims=True) if largest else array.argmin(-1, keepdims=True))


def fps(points: Tensor, n: int) -> Tensor:
    """Farthest point sampling: (b, any, 3) -> (b, n) indices, from index 0, ties to the lowest index.

    Once every distinct point is taken all distances tie at zero, so the remaining indices are 0.
    """
    return _fps(_plain(points), n)


@operator(lambda points, n: (points.shape[0], n))
def _fps(points: Tensor, n: int) -> Tensor:
    def sample(clouds: Tensor) -> Tensor:
        axes = rearrange(clouds, "b n c -> c b n").contiguous()
        gap = torch.full_like(axes[0], torch.inf)  # squared distance to the nearest point taken so far
        taken = [torch.zeros_like(gap[:, :1], dtype=torch.long)]
        for _ in range(n - 1):
            last = axes.gather(2, taken[-1].expand(len(axes), -1, -1))
            gap = torch.minimum(gap, (axes - last).square_().sum(0))
            taken.append(arg_extreme(gap, largest=True))
        return torch.cat(taken, 1)

    return in_chunks(sample, points.shape[1] * points.shape[2], points)


@operator(lambda values: values.shape)
def argsort(values: Tensor) -> Tensor:
    """The order of non-negative values along the last axis."""
    if exporting() or not (values.is_cpu and values.dtype == torch.float32):
        return values.argsort(-1).contiguous()
    # NumPy sorts integers ten times as fast. Such floats order as their bits do, so sort [bits; index].
    keys = torch.arange(values.shape[-1]).add(values.detach().view(torch.int32), alpha=2**32).contiguous()
    keys.numpy().sort()
    return keys.bitwise_and_(2**32 - 1)


@operator(lambda distance, k: (*distance.shape[:2], k))
def _smallest(distance: Tensor, k: int) -> Tensor:
    """Indices of each row's k smallest entries, in order."""
    if k == 1:
        return arg_extreme(distance, largest=False)
    if exporting() or not distance.is_cpu:
        return distance.topk(k, largest=False).indices
    n = distance.shape[-1]
    size = math.gcd(n, 2 ** round(math.log2(n / k) / 2))
    if size < 4:
        return argsort(distance)[..., :k].contiguous()
    # Sorting is far slower than min. The k smallest entries lie in the k columns with the smallest minima.
    table = rearrange(distance, "b m (size columns) -> b m size columns", size=size)
    columns = argsort(table.amin(2))[..., :k]
    candidates = (columns[:, :, None] + torch.arange(0, n, n // size)[:, None]).flatten(2)
    return candidates.gather(2, argsort(distance.gather(2, candidates))[..., :k])


def knn(query: Tensor, points: Tensor, k: int) -> Tensor:
    """(b, m, c), (b, n, c) -> (b, m, k) indices, nearest first. With fewer than k points, they repeat."""
    n = points.shape[1]
    if k > n:
        return knn(query, points, n)[..., torch.arange(k, device=points.device) % n]
    if points.shape[-1] > 3:
        return _search(query, points, lambda distance: _smallest(distance, k))
    return _knn(_plain(query), _plain(points), k)


@operator(lambda query, points, k: (*query.shape[:2], k))
def _knn(query: Tensor, points: Tensor, k: int) -> Tensor:
    return _search(query, points, lambda distance: _smallest(distance, k))


def nearest(query: Tensor, points: Tensor) -> Tensor:
    """(b, m, 3), (b, n, 3) -> (b, m) index of each query's nearest point."""
    return knn(query, points, 1)[..., 0]


def ball_query(query: Tensor, points: Tensor, radius: float, k: int) -> Tensor:
    """(b, m, k): the first k points within `radius` in index order, padded with the first.

    A query with an empty ball gets its nearest point.
    """
    n = points.shape[1]

    def first_hits(distance: Tensor) -> Tensor:
        inside = distance < radius**2
        if exporting():  # ONNX has no searchsorted
            index = torch.where(inside, torch.arange(n, device=inside.device), n)
            index = F.pad(index, (0, max(k - n, 0)), value=n).topk(k, largest=False).values
        else:  # where the running count reaches 1, 2, ..., k
            wanted = torch.arange(1, k + 1, device=inside.device, dtype=torch.int32).repeat(*inside.shape[:2], 1)
            index = torch.searchsorted(inside.cumsum(-1, dtype=torch.int32), wanted)
        first = torch.where(index[..., 0] < n, index[..., 0], distance.min(-1).indices)
        return torch.where(index < n, index, first[..., None])

    return _search(query, points, first_hits)


def cycle_kept(keep: Tensor, count: int) -> Tensor:
    """(b, n) bool -> (b, count): each row's true positions in order, starting over when they run out."""
    seen = keep.cumsum(1)
    return torch.searchsorted(seen, torch.arange(count, device=keep.device) % seen[:, -1:] + 1)


# Gathering


def gather(values: Tensor, index: Tensor) -> Tensor:
    """values (b, n, ...) at index (b, *any) -> (b, *any, ...)."""
    rows = values.flatten(0, 1).index_select(0, flat_index(index, values.shape[1]).flatten())
    return rows.view(*index.shape, *values.shape[2:])


def flat_index(index: Tensor, n: int) -> Tensor:
    """Turn indices into each cloud's n rows into indices into all b·n rows."""
    starts = n * torch.arange(index.shape[0], device=index.device)
    return index + starts.view(-1, *[1] * (index.ndim - 1))


class Patches(NamedTuple):
    centers: Tensor  # (b, m, 3)
    offsets: Tensor  # (b, m, k, 3): each patch's points, relative to its centre


class Groups(NamedTuple):
    """A cloud's patches as indices, so that a deformed copy of the cloud can be cut the same way."""

    centers: Tensor  # (b, m)
    members: Tensor  # (b, m, k)

    def pick(self, index: Tensor) -> Groups:
        return Groups(gather(self.centers, index), gather(self.members, index))

    def cut(self, points: Tensor) -> Patches:
        centers = gather(points, self.centers)
        return Patches(centers, gather(points, self.members) - centers[:, :, None])


def group(points: Tensor, m: int, k: int, radius: float | None = None) -> Groups:
    """m FPS centres, each with its k nearest points or, given a radius, with its ball query."""
    index = fps(points, m)
    centers = gather(points, index)
    return Groups(index, knn(centers, points, k) if radius is None else ball_query(centers, points, radius, k))


def join(centers: Tensor, patches: Tensor) -> Tensor:
    """Put patches (b, m, k, 3) back on their centres, as one cloud (b, m·k, 3)."""
    return rearrange(patches + centers[:, :, None], "b m k c -> b (m k) c")


def interpolate(query: Tensor, points: Tensor, values: Tensor) -> Tensor:
    """Carry values (b, n, c) from points to queries: 3 nearest neighbours, weighted by 1 / distance²."""
    index = knn(query, points, min(3, points.shape[1]))
    weights = 1 / ((gather(points, index) - query[:, :, None]).square().sum(-1) + 1e-8)
    weights = (weights / weights.sum(-1, keepdim=True)).to(values.dtype)
    return einsum(weights, gather(values, index), "b m k, b m k c -> b m c")


def chamfer(a: Tensor, b: Tensor, squared: bool = True) -> Tensor:
    """(b, m, 3), (b, n, 3) -> (b,): the mean squared nearest distance, summed both ways (Point-DAE, Eq. 2).

    Only the nearest pairs carry gradient, so no distance matrix is kept. `squared=False` sums plain distances.
    """

    def one_way(source: Tensor, target: Tensor) -> Tensor:
        offset = source - gather(target, nearest(source, target))
        return (offset.square().sum(-1) if squared else offset.norm(dim=-1)).mean(1)

    if not (a.numel() and b.numel()):
        raise InputError("the Chamfer distance needs at least one point in each cloud")
    dtype = torch.promote_types(at_least_fp32(a).dtype, b.dtype)
    a, b = a.to(dtype), b.to(dtype)
    return one_way(a, b) + one_way(b, a)


# Triton kernels. Each does what its search above does, and is used only once it has been seen to do so faster.

if triton is not None:

    @triton.jit
    def fps_kernel(axes, gaps, out, n, m, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
        """One program per cloud runs the whole sampling loop, in tiles. axes (b, 3, n), gaps (b, n), out (b, m)."""
        cloud = tl.program_id(0).to(tl.int64)
        axes += cloud * 3 * n
        gaps += cloud * n
        last = tl.zeros((), tl.int32)
        for step in range(m):
            tl.store(out + cloud * m + step, last)
            widest = tl.full((), -1.0, tl.float32)
            winner = tl.zeros((), tl.int32)
            for start in range(0, n, BLOCK):
                i = start + tl.arange(0, BLOCK)
                distance = tl.zeros((BLOCK,), tl.float32)
                for axis in tl.static_range(3):
                    offset = tl.load(axes + axis * n + i, mask=i < n, other=0.0) - tl.load(axes + axis * n + last)
                    distance += offset * offset
                gap = tl.minimum(tl.load(gaps + i, mask=i < n, other=-1.0), distance)  # padding never wins
                tl.store(gaps + i, gap, mask=i < n)
                farthest, column = tl.max(gap, 0, return_indices=True)
                winner = tl.where(farthest > widest, start + column, winner)
                widest = tl.maximum(widest, farthest)
            last = tl.minimum(winner, n - 1)  # in bounds even among NaNs
            tl.debug_barrier()  # the next step reads the gaps that this one stored

    @triton.jit
    def store_smallest(row, j, out, n, k):  # type: ignore[no-untyped-def]
        """Take the minimum of a row that is held in registers, k times over."""
        row = tl.where(row < float("inf"), row, float("inf"))  # NaNs come last
        for rank in range(k):
            column = tl.argmin(row, 0)
            tl.store(out + rank, tl.minimum(column, n - 1))
            row = tl.where(j == column, float("inf"), row)

    @triton.jit
    def smallest_kernel(distance, out, n, k, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
        """One program per row. distance (rows, n), out (rows, k)."""
        i, j = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
        store_smallest(tl.load(distance + i * n + j, mask=j < n, other=float("inf")), j, out + i * k, n, k)

    @triton.jit
    def knn_kernel(query, axes, out, m, n, k, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
        """One program per query, whose distances never reach memory. query (b, m, 3), axes (b, 3, n), out (b, m, k)."""
        i, j = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
        distance = tl.zeros((BLOCK,), tl.float32)
        for axis in tl.static_range(3):
            p = tl.load(axes + (i // m * 3 + axis) * n + j, mask=j < n, other=float("inf"))
            offset = tl.load(query + 3 * i + axis) - p
            distance += offset * offset
        store_smallest(distance, j, out + i * k, n, k)


def fps_triton(points: Tensor, n: int, tile: int = 4096) -> Tensor:
    axes = rearrange(points, "b n c -> b c n").contiguous()
    gaps = points.new_full(points.shape[:2], torch.inf)
    out = points.new_empty((len(points), n), dtype=torch.long)
    block = min(max(triton.next_power_of_2(points.shape[1]), 32), tile)
    fps_kernel[(len(points),)](axes, gaps, out, points.shape[1], n, BLOCK=block, num_warps=max(block // 256, 1))
    return out


def row_layout(n: int) -> dict[str, int]:
    """A thread holds 32 of a row's n distances, so up to 1,024 need no barrier between warps."""
    block = max(triton.next_power_of_2(n), 32)
    return {"BLOCK": block, "num_warps": max(block // 1024, 1)}


def smallest_triton(distance: Tensor, k: int) -> Tensor:
    b, m, n = distance.shape
    out = distance.new_empty((b, m, k), dtype=torch.long)
    smallest_kernel[(b * m,)](distance.contiguous(), out, n, k, **row_layout(n))
    return out


def knn_triton(query: Tensor, points: Tensor, k: int) -> Tensor:
    (b, m, _), n = query.shape, points.shape[1]
    out = query.new_empty((b, m, k), dtype=torch.long)
    knn_kernel[(b * m,)](query.contiguous(), points.mT.contiguous(), out, m, n, k, **row_layout(n))
    return out


class Kernel(NamedTuple):
    launch: Search
    fits: Callable[..., bool]  # whether it can take these arguments


KERNELS = {
    "_fps": Kernel(fps_triton, lambda points, n: points.shape[2] == 3),
    "_knn": Kernel(knn_triton, lambda query, points, k: points.shape[2] == 3 and points.shape[1] <= 2**14),
    "_smallest": Kernel(smallest_triton, lambda distance, k: distance.shape[2] <= 2**14),
}
# By search, device and sizes (rounded up to powers of two): "faster", "slower", "differs" or "fails: why".
VERDICTS: dict[tuple[str, str, tuple[int, ...]], str] = {}


def faster_of(search: Search, x: Tensor, *rest: Tensor | int) -> Tensor:
    """Run a search by its kernel, if that passed its trial at about these sizes, or else by torch."""
    kernel = KERNELS.get(search.__name__)
    if kernel is None or x.dtype != torch.float32 or not kernel.fits(x, *rest):
        return search(x, *rest)
    sizes = [size for a in (x, *rest) for size in (a.shape if isinstance(a, Tensor) else [a])]
    key = search.__name__, str(x.device), tuple(2 ** (size - 1).bit_length() for size in sizes)
    with torch.cuda.device_of(x):
        if key not in VERDICTS and not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
            verdict = VERDICTS[key] = trial(kernel.launch, search, x, *rest)
            if verdict not in ("faster", "slower"):
                warnings.warn(
                    f"{kernel.launch.__name__} gives way to the slower torch path: it {verdict}", stacklevel=1
                )
        return kernel.launch(x, *rest) if VERDICTS.get(key) == "faster" else search(x, *rest)


def trial(launch: Search, search: Search, x: Tensor, *rest: Tensor | int) -> str:
    """Compare and time both on random whole numbers, whose squared distances are exact and seldom tie."""
    draw = partial(torch.randint, generator=torch.Generator(x.device).manual_seed(0), dtype=x.dtype, device=x.device)
    inputs = [draw(2**11 if a.shape[2] == 3 else 2**24, a.shape) if isinstance(a, Tensor) else a for a in (x, *rest)]

    def seconds(function: Search) -> float:
        start = time.perf_counter()
        function(*inputs).sum().item()  # waits for the device
        return time.perf_counter() - start

    if triton is None:
        return "fails: Triton is not installed"
    try:
        found = launch(*inputs)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a missing C compiler, driver or architecture each raises its own type
        return f"fails: {error}"
    if (found != search(*inputs)).float().mean() > 0.01:  # torch's topk may order ties otherwise
        return "differs"
    ours, theirs = (min(seconds(function) for _ in range(3)) for function in (launch, search))
    return "faster" if ours < theirs else "slower"
