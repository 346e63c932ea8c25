import math

import pytest
import torch
import torch.nn.functional as F
from support import sphere

import classifier
import fps_knn
import models
from fps_knn import InputError


def sized():
    encoder = models.build_encoder(models.EncoderConfig("pointnet", width=2))
    return classifier.Classifier(encoder, classifier.Config(2, hidden=(), dropout=(), use_size=True)).eval()


def test_the_head_reads_standardised_sizes_in_any_unit():
    model, points, inputs = sized(), sphere(2, 16), []
    model.head.register_forward_pre_hook(lambda _, x: inputs.append(x[0][:, -3:]))
    extents = torch.tensor([[2.0, 1, 1], [2, math.e, 1]])  # only the heights differ
    for unit in 1, 1000:
        model.sizes.fit(unit * extents)
        restored = sized()
        restored.load_state_dict(model.state_dict())
        assert torch.equal(restored(points, unit * extents), model(points, unit * extents))
        torch.testing.assert_close(inputs[-1], torch.tensor([[0, -1.0, 0], [0, 1, 0]]))
    assert model(points, torch.tensor([[1.0, 0, 1], [0, 0, 0]])).isfinite().all()
    with pytest.raises(InputError, match="extents"):
        model(points)


def test_smoothing_leaves_the_stated_share_on_the_label():
    logits = torch.randn(1, 4)
    expected = -(F.log_softmax(logits[0], 0) * torch.tensor([0.1, 0.7, 0.1, 0.1])).sum()
    assert classifier.cross_entropy(logits, torch.tensor([1]), 0.3).item() == pytest.approx(expected.item())


@pytest.mark.parametrize("readout", ["class", "b"])
def test_kept_groups_give_the_same_logits_without_a_search(readout, monkeypatch):
    encoder = models.Transformer(models.EncoderConfig(points=64, width=12, depth=1, embed_width=4, class_token=True))
    model, points = classifier.Classifier(encoder, classifier.Config(3, readout)).eval(), sphere(2, 64)
    expected, groups = model(points), model.group(points)
    monkeypatch.delattr(fps_knn, "group")
    assert torch.equal(model(points, None, *groups), expected)
