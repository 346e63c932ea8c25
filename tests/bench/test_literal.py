"""Each fast form against its literal equation, in float64: outputs, gradients and running statistics."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch

import classifier
import fps_knn
import models
import point_dae
import point_rae
import tokenizer
from bench import literal
from harness import presets

MODES = pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
TOKENIZER = tokenizer.Config(64, 16, 12, 8, 8, hidden=4, prompts=3, vit_width=12, vit_depth=2, vit_heads=2)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def assert_same(module, training, fast, slow, *inputs):
    module = module.double().train(training)
    for name, tensor in module.state_dict().items():
        if tensor.ndim == 1:  # gains of both signs, and statistics that matter
            tensor.copy_(torch.rand_like(tensor) + 0.5 if "running_var" in name else torch.randn_like(tensor))
    seen = []
    for form in fast, slow:
        twin, leaves = copy.deepcopy(module), [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
        torch.manual_seed(1)
        output = form(twin, *leaves)
        if output.requires_grad:
            torch.manual_seed(2)
            output.backward(randn(*output.shape))
        gradients = [x.grad for x in (*leaves, *twin.parameters()) if x.grad is not None]
        seen.append({"output": output, "gradients": gradients, "state": twin.state_dict()})
    assert seen[0]["output"].abs().sum() > 0
    torch.testing.assert_close(*seen, rtol=1e-9, atol=1e-9)


def call(module, *inputs):
    return module(*inputs)


@MODES
def test_patch_embedding(training):
    assert_same(models.PatchEmbed.of_points(8, 12), training, call, literal.patch_embed, randn(2, 5, 7, 3))


@MODES
@pytest.mark.parametrize(("channels", "groups"), [(3, 0), (6, 0), (6, 4)])
def test_edge_convolution(training, channels, groups):
    x = randn(3, 40, channels) + 2
    assert_same(models.EdgeConv(channels, 16, groups), training, call, literal.edge_conv, x, fps_knn.knn(x, x, 5))


@MODES
def test_dgcnn(training):
    assert_same(models.DGCNN(presets.encoder("demo", "dgcnn", "dae")), training, call, literal.dgcnn, randn(3, 96, 3))


@MODES
def test_folding(training):
    assert_same(point_dae.Folding(10, 32), training, call, literal.folding, randn(4, 10))


@MODES
def test_point_dae_transformer(training):
    sizes = replace(presets.encoder("demo", "transformer", "dae"), drop_path=0)
    model = point_dae.build(models.Transformer(sizes), point_dae.Config(decoder_depth=2, decoder_width=16))
    split = models.random_split(torch.empty(3, 16), (0.6,))

    def fast(model, clean, deformed):
        model.deform = lambda _: (deformed, clean)
        return model(clean, split).losses["loss"]

    slow = partial(literal.dae_transformer, split=split, embed_all=not training)
    assert_same(model, training, fast, slow, randn(3, 128, 3), randn(3, 128, 3))


@MODES
def test_prompted_vit(training):
    assert_same(tokenizer.Bridge(TOKENIZER), training, call, literal.bridge, randn(2, 6, 16), randn(2, 6, 3))


@MODES
def test_tokenizer_fold(training):
    def fast(fold, f):
        return fold(f[None]).fine[0]

    assert_same(tokenizer.Fold(10, 4, 16), training, fast, literal.patch_fold, randn(5, 10))


@pytest.mark.parametrize("noise", [False, True])
def test_hard_tokens(noise, monkeypatch):
    # The same distribution (see test_tokenizer.py), from the random numbers that the literal form takes.
    monkeypatch.setattr(tokenizer, "draw", lambda logits: tokenizer.add_gumbel(logits).argmax(-1))

    def fast(model, *patches):
        return model.tokenize(*patches, noise=noise)

    def slow(model, *patches):
        return literal.tokenize(model, *patches, noise=noise)

    assert_same(tokenizer.Tokenizer(TOKENIZER), False, fast, slow, randn(2, 8, 3), randn(2, 8, 8, 3))


@MODES
def test_point_rae(training):
    config = point_rae.Config(regressor_depth=2, target_width=3, momentum=0.9 if training else 1)
    model = point_rae.PointRAE(models.Transformer(presets.encoder("demo", "transformer", "rae")), config)
    split = models.random_split(torch.empty(3, 16), (0.8,))

    def targets(centers, patches):
        return centers + patches.mean(2)

    def fast(model, points):
        return model(points, targets, split=split).losses["loss"]

    slow = partial(literal.rae, targets=targets, split=split, embed_all=not training)
    assert_same(model, training, fast, slow, randn(3, 128, 3))


@MODES
def test_point_rae_classifier(training):
    encoder = models.Transformer(presets.encoder("demo", "transformer", "rae"))
    model = classifier.Classifier(encoder, classifier.Config(5, "b", regressor_depth=2))
    assert_same(model, training, call, literal.rae_classifier, randn(4, 128, 3))


def test_bf16_attention_matches_sdpa():
    q, k, v = torch.randn(3, 2, 2, 9, 8)
    mask = (torch.arange(9) < 6).expand(2, 1, 1, 9)
    found = models.attend(q.bfloat16(), k.bfloat16(), v.bfloat16(), mask)
    torch.testing.assert_close(found.float(), models.attend(q, k, v, mask), atol=0.03, rtol=0.03)
