import numpy as np
import pytest
import torch
from scipy.spatial import cKDTree
from scipy.spatial.distance import cdist

import fps_knn


def reference_fps(cloud, n):
    taken = [0]
    while len(taken) < n:
        taken.append(int(cdist(cloud, cloud[taken], "sqeuclidean").min(1).argmax()))
    return taken


PLACEMENTS = pytest.mark.parametrize(("size", "offset"), [(1, 0), (1e-9, 0), (1, 1e4)], ids=["unit", "tiny", "far"])


@PLACEMENTS
@pytest.mark.parametrize("n", [1, 2, 37, 300])
def test_fps_matches_the_definition(n, size, offset):
    points = torch.randn(3, n, 3) * size + offset
    assert fps_knn.fps(points, 20).tolist() == [reference_fps(cloud.double().numpy(), 20) for cloud in points]


def test_fps_breaks_ties_low_and_skips_nothing():
    line = torch.tensor([[[0.0, 0, 0], [2, 0, 0], [-2, 0, 0], [2, 0, 0], [0.001, 0, 0]]])
    assert fps_knn.fps(line, 6).tolist() == [[0, 1, 2, 4, 0, 0]]


@PLACEMENTS
@pytest.mark.parametrize(("n", "k", "channels"), [(50, 7, 3), (1024, 20, 3), (999, 5, 3), (512, 10, 16), (8, 8, 3)])
def test_knn_matches_a_kd_tree(n, k, channels, size, offset):
    points, query = (torch.randn(2, count, channels) * size + offset for count in (n, 33))
    found = fps_knn.gather(points, fps_knn.knn(query, points, k)).double()
    expected = np.stack([cKDTree(p).query(q, k)[0] for p, q in zip(points.double(), query.double(), strict=True)])
    np.testing.assert_allclose((found - query[:, :, None]).norm(dim=-1), expected, rtol=1e-5)


def test_knn_with_repeated_or_too_few_points():
    repeated = torch.randn(1, 4, 3).repeat(1, 128, 1)
    index = fps_knn.knn(repeated[:, :4], repeated, 16)
    assert (index % 4 == torch.arange(4)[:, None]).all() and all(len(row.unique()) == 16 for row in index[0])
    assert fps_knn.knn(torch.zeros(1, 1, 3), torch.tensor([[[2.0, 0, 0], [1, 0, 0]]]), 5).tolist() == [
        [[1, 0, 1, 0, 1]]
    ]


def test_chunks_bound_the_matrix_and_change_nothing(monkeypatch):
    points, sizes = torch.randn(5, 200, 3), []
    expected = fps_knn.knn(points, points, 4), fps_knn.fps(points, 9)
    distances = fps_knn._squared_distances
    monkeypatch.setattr(fps_knn, "chunk_size", lambda _: 1300)
    monkeypatch.setattr(fps_knn, "_squared_distances", lambda *x: sizes.append((d := distances(*x)).numel()) or d)
    assert torch.equal(fps_knn.knn(points, points, 4), expected[0]) and torch.equal(fps_knn.fps(points, 9), expected[1])
    assert max(sizes) <= 1300


def test_geometry_ignores_autocast():
    points, features = torch.randn(2, 300, 3), torch.randn(2, 300, 24)

    def compute():
        return fps_knn.knn(features, features, 9), fps_knn.chamfer(points, points.flip(0)), fps_knn.fps(points, 30)

    with torch.autocast("cpu", torch.bfloat16):
        mixed = compute()
    assert all(map(torch.equal, mixed, compute()))


def test_ball_query_takes_the_first_hits():
    points = torch.rand(2, 200, 3)
    index = fps_knn.ball_query(points[:, :30], points, 0.2, 8)
    for cloud, rows in zip(points, index, strict=True):
        for hits, row in zip(cKDTree(cloud).query_ball_point(cloud[:30], 0.2, return_sorted=True), rows, strict=True):
            assert row.tolist() == (hits + hits[:1] * 8)[:8]
    far = torch.full((2, 1, 3), 9.0)
    assert torch.equal(fps_knn.ball_query(far, points, 0.2, 2), fps_knn.knn(far, points, 1).expand(2, 1, 2))


def test_interpolation_by_hand():
    points = torch.tensor([[[1.0, 0, 0], [0, 2, 0], [0, 0, 2], [9, 9, 9]]])
    values = torch.tensor([[[6.0], [12], [0], [1000]]])
    query = torch.tensor([[[0.0, 0, 0], [0, 2, 0]]])  # weights 1 : 1/4 : 1/4, and all on one point
    assert fps_knn.interpolate(query, points, values).flatten().tolist() == pytest.approx([6, 12])


def test_groups_are_centred_neighbourhoods():
    points = torch.randn(2, 100, 3)
    centers, patches = fps_knn.group(points, 6, 5).cut(points)
    assert torch.equal(centers[1], points[1, reference_fps(points[1].numpy(), 6)])
    np.testing.assert_allclose(patches[1].norm(dim=-1), cKDTree(points[1]).query(centers[1], 5)[0], atol=1e-6)


@PLACEMENTS
@pytest.mark.parametrize("squared", [True, False])
def test_chamfer_and_its_gradient_match_equation_2(squared, size, offset):
    a, b = ((torch.randn(3, n, 3) * size + offset).requires_grad_() for n in (41, 17))
    distances = (a.double()[:, :, None] - b.double()[:, None]).norm(dim=-1) ** (2 if squared else 1)
    expected = distances.min(1).values.mean(1) + distances.min(2).values.mean(1)
    found = fps_knn.chamfer(a, b, squared)
    torch.testing.assert_close(found.double(), expected, rtol=1e-5, atol=0)
    for ours, theirs in zip(*(torch.autograd.grad(x.sum(), (a, b)) for x in (found, expected)), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5 * theirs.abs().max().item())


def test_chamfer_by_hand_and_at_zero():
    a, b = torch.zeros(1, 1, 3, requires_grad=True), torch.tensor([[[1.0, 0, 0], [0, 3, 0]]])
    assert fps_knn.chamfer(a, b).item() == 1 + (1 + 9) / 2
    fps_knn.chamfer(a, a.detach(), squared=False).backward()
    assert a.grad.tolist() == [[[0, 0, 0]]]


@pytest.mark.parametrize("n", [1, 7, 300])
def test_argsort_is_a_stable_sort(n):
    values = torch.rand(5, 3, n).mul(20).round() * 10.0 ** torch.randint(-30, 30, (5, 3, 1))  # with zeros and ties
    values[0, 0, 0] = torch.inf
    for x in values, values.mT:
        assert torch.equal(fps_knn.argsort(x), x.argsort(dim=-1, stable=True))
