import pytest
import torch
import torch.nn.functional as F

import models
from bench import traffic
from harness.optimizer import Schedule


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_views_are_free_and_an_expanded_axis_is_read_once():
    x, row = meta(10, 100), meta(100)
    counted = traffic.count(lambda: (x.view(-1, 100) + row.expand(10, -1)).relu_().T)
    assert (counted.launches, counted.bytes) == (2, 4 * (1000 + 100 + 1000) + 4 * (1000 + 1000))


def test_a_gather_reads_only_what_it_takes():
    table, index = meta(10_000, 8), meta(5, dtype=torch.long)
    assert traffic.count(lambda: table.index_select(0, index)).bytes == 2 * 5 * 8 * 4 + 5 * 8


@pytest.mark.parametrize(("half", "launches", "rate"), [(True, 3, 65e12), (False, 1, 13e12)])
def test_a_product_is_cast_as_by_autocast_and_bound_by_its_arithmetic(half, launches, rate):
    x, weight, n = meta(8192, 8192), meta(8192, 8192), 8192**2
    counted = traffic.count(lambda: F.linear(x, weight), half=half)
    casts = 2 * (4 + 2) * n if half else 0
    assert (counted.launches, counted.bytes) == (launches, casts + 3 * n * (2 if half else 4))
    assert counted.seconds() == pytest.approx(2 * 8192**3 / rate + casts / 750e9 + 3e-6 * launches)


def test_a_layer_norm_is_cast_to_fp32_unless_it_switches_autocast_off():
    x = meta(10_000, 100, dtype=torch.float16)
    theirs, ours = (kind(100, device="meta") for kind in (torch.nn.LayerNorm, models.LayerNorm))
    assert traffic.count(lambda: theirs(x)).bytes == pytest.approx((2 + 4 + 4 + 4) * x.numel(), rel=0.03)
    assert traffic.count(lambda: ours(x)).bytes == pytest.approx((2 + 2) * x.numel(), rel=0.03)
    assert not torch.is_autocast_enabled("cuda")


def test_attention_never_writes_its_scores():
    q = meta(2, 4, 1024, 8, dtype=torch.float16)
    counted = traffic.count(lambda: F.scaled_dot_product_attention(q, q, q))
    assert counted.launches == 1 and 4 * q.nbytes <= counted.bytes < 5 * q.nbytes


def test_small_kernels_wait_for_the_host_unless_they_are_replayed():
    x = meta(1)
    counted = traffic.count(lambda: x.neg().neg())
    assert (counted.seconds(), counted.seconds(cuda_graphs=True)) == pytest.approx((66e-6, 6e-6), rel=1e-3)


def test_training_adds_the_backward_pass_and_the_optimiser():
    weight = torch.nn.Parameter(meta(10**6))
    counted = traffic.count(lambda: weight.sin().sum(), [weight], Schedule())
    forward, backward, optimiser = 2 + 1, 2 + 2, 2 + 7  # in passes over the weight: sin, sum; cos, product
    assert counted.bytes == pytest.approx((forward + backward + optimiser) * weight.nbytes, rel=1e-4)
