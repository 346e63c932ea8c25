import numpy as np
import pytest
import torch
from scipy.special import rel_entr
from support import in_one_graph, sphere

import fps_knn
import tokenizer


def test_tokenizer_losses_against_scipy():
    model, points = tokenizer.Tokenizer(tokenizer.Config(64, 8, 12, 8, 8, hidden=4, vit_depth=0)).eval(), sphere(3, 64)
    logits, _ = model.logits(*fps_knn.group(points, 8, 8).cut(points))
    kl = rel_entr(1 / 12, logits.softmax(-1).mean(1).detach().numpy()).sum(1).mean()
    assert model(points, 0)["kl"].item() == pytest.approx(kl, rel=1e-3)


def test_schedules():
    temperature, kl_share = tokenizer.schedules(torch.tensor([0, 50_000, 60_000, 196_500]) / 196_500)
    assert temperature[[0, 1, 3]].tolist() == pytest.approx([1, 1 - 0.9375 / 2, 0.0625])
    assert kl_share[[0, 2, 3]].tolist() == pytest.approx([0, 0.5, 1])


@pytest.mark.parametrize("sample", [tokenizer.draw, lambda logits: tokenizer.add_gumbel(logits).argmax(-1)])
def test_a_draw_and_a_gumbel_argmax_both_sample_the_softmax(sample):
    logits = torch.tensor([[0.0, 1, -torch.inf, 2], [3, 0, 1, 2]])
    for codes, row in zip(sample(logits.expand(20_000, 2, 4)).T, logits, strict=True):
        np.testing.assert_allclose(codes.bincount() / 20_000, row.softmax(0), atol=0.01)


def test_a_draw_stays_in_the_codebook_after_an_overflow():
    assert 0 <= tokenizer.draw(torch.full((1, 4), torch.nan)) < 4


@pytest.mark.slow
def test_a_step_compiles_whole():
    model = tokenizer.Tokenizer(tokenizer.Config(64, 16, 8, 8, 8, hidden=4, vit_width=8, vit_depth=1, vit_heads=2))
    progress = torch.tensor(0.3)
    in_one_graph(lambda x: model(x, progress)["loss"], sphere(2, 64))
