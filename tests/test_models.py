import copy
import importlib
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import support
import torch
from support import ROOT, Trap, in_one_graph, parameters, sphere
from torch import nn

import classifier
import fps_knn
import models
import point_dae
import point_rae
import pretrain
import tokenizer
from harness import presets


def paper(name, method="dae", **changes):
    return models.build_encoder(replace(presets.encoder("paper", name, method), **changes))


def dae(name, **changes):
    return point_dae.build(paper(name), replace(pretrain.default_config("dae", name), **changes))


def dae_classifier(name, **options):
    encoder = paper(name, class_token=name == "transformer")
    return classifier.Classifier(encoder, classifier.Config(40, **options, **classifier.DAE_HEADS.get(name, {})))


# Counted on the authors' classes.
COUNTS = {
    "pointnet": (lambda: paper("pointnet"), 143_104),
    "pointnet with T-Nets": (lambda: paper("pointnet", tnets=True), 2_803_529),
    "pointnet2": (lambda: paper("pointnet2"), 805_184),
    "dgcnn": (lambda: paper("dgcnn"), 617_856),
    "transformer": (lambda: paper("transformer"), 21_825_024),
    "hierarchical": (lambda: paper("hierarchical"), 12_654_976),
    "dgcnn autoencoder": (lambda: dae("dgcnn"), 5_865_856),
    "dgcnn folding": (lambda: dae("dgcnn", global_decoder="fold").decoder, 4_209_670),
    "transformer autoencoder": (lambda: dae("transformer"), 31_205_702),
    "fc patch head": (lambda: dae("transformer", local_decoder="fc").local_decoder, 36_960),
    "point-m2ae": (lambda: dae("hierarchical", objective="local"), 15_255_856),
    "hierarchical global head": (lambda: dae("hierarchical").global_decoder, 1_640_640),
    "dgcnn head": (lambda: dae_classifier("dgcnn").head, 667_944),
    "transformer classifier": (lambda: dae_classifier("transformer", readout="class"), 22_362_664),
    "hierarchical classifier": (lambda: dae_classifier("hierarchical"), 12_830_632),
    "rae encoder": (lambda: paper("transformer", "rae"), 21_825_792),
    "rae student": (lambda: point_rae.PointRAE(paper("transformer", "rae"), point_rae.Config()), 32_671_616),
    "rae classifier": (
        lambda: classifier.Classifier(paper("transformer", "rae"), classifier.Config(15, "b")),
        29_506_831,
    ),
    "tokenizer, trainable": (lambda: tokenizer.Tokenizer(tokenizer.Config()), 31_129_883),
    "tokenizer": (lambda: tokenizer.Tokenizer(tokenizer.Config()).requires_grad_(), 116_185_883),
    "plain dvae": (lambda: tokenizer.Tokenizer(tokenizer.Config(vit_depth=0)), 29_259_675),
}


@pytest.mark.parametrize("name", COUNTS)
def test_parameter_counts(name):
    build, count = COUNTS[name]
    with torch.device("meta"):
        assert parameters(build()) == count


@pytest.mark.parametrize("name", models.PAPER_ENCODERS)
def test_a_feature_depends_on_its_own_cloud_alone(name):
    encoder, points = (
        models.build_encoder(presets.encoder("demo", name, "dae")).double().eval(),
        sphere(3, 150).double(),
    )
    features = encoder(points)
    assert features.shape == (3, encoder.dim) and not torch.allclose(features[0], features[1])
    torch.testing.assert_close(encoder(points[1:2]), features[1:2])
    if name not in (
        "pointnet2",
        "detr",
    ):  # their ball query goes by index. FPS starts from the first point, which stays.
        torch.testing.assert_close(encoder(torch.cat([points[:, :1], points[:, 1:].flip(1)], 1)), features)


def test_vector_attention_against_a_loop():
    block, points, x = (
        models.VectorAttention(16, 4).double().eval(),
        sphere(1, 9).double(),
        torch.randn(1, 9, 16).double(),
    )
    q, k, v = block.qkv(block.before(x))[0].chunk(3, -1)
    rows = []
    for i in range(9):
        near = (points[0] - points[0, i]).norm(dim=1).argsort()[:4]
        delta = block.delta(points[0, near] - points[0, i])
        rows.append((block.gamma(k[near] - q[i] + delta).softmax(0).repeat(1, 8) * (v[near] + delta)).sum(0))
    torch.testing.assert_close(block(points, x)[0], (x[0] + block.after(torch.stack(rows))).relu())


def test_multi_scale_masking_equals_encoding_the_visible_tokens_alone():
    """Without padding, one cloud at a time, by boolean indexing."""
    encoder, points = models.Hierarchical(presets.encoder("demo", "hierarchical", "dae")).eval(), sphere(3, 128)
    scales = encoder.group(points)
    visible, _ = models.random_split(scales[2].centers, (0.6,))
    outputs = encoder.encode(points, scales, visible)
    assert len(outputs[0].seen.sum(1).unique()) > 1, "the clouds must need different padding"
    for b in range(3):
        seen = [visible[b].sort().values]
        for groups in scales[2], scales[1]:
            seen.insert(0, groups.members[b, seen[0]].unique())
        cloud, tokens = points[b], None
        for i, groups in enumerate(scales):
            centers, members = cloud[groups.centers[b]], groups.members[b, seen[i]]
            inputs = cloud[members] - centers[seen[i], None] if tokens is None else tokens[members]
            x = encoder.stacks[i](encoder.embeds[i](inputs[None]), encoder.positions[i](centers[None, seen[i]]))[0]
            tokens, cloud = torch.full((len(centers), x.shape[1]), torch.nan).index_put((seen[i],), x), centers
            assert outputs[i].seen[b].nonzero()[:, 0].tolist() == seen[i].tolist()
            torch.testing.assert_close(outputs[i].tokens[b, seen[i]], encoder.norms[i](x), atol=1e-4, rtol=1e-4)


def test_drop_path_drops_whole_clouds_and_keeps_the_mean():
    output = models.DropPath(0.25)(torch.ones(4000, 2, 3)).flatten(1)
    assert (output == output[:, :1]).all() and (output == 0).float().mean() == pytest.approx(0.25, abs=0.03)
    assert output.mean() == pytest.approx(1, abs=0.04)


def test_masks_partition_the_patches():
    counts = set()
    for _ in range(200):
        visible, masked = models.random_split(torch.empty(2, 64), (0.5, 0.8))
        assert torch.cat([visible, masked], 1).sort().values.tolist() == [list(range(64))] * 2
        counts.add(masked.shape[1])
    assert counts <= {*range(32, 52)} and len(counts) > 15
    assert models.random_split(torch.empty(1, 64), (0.8,)).masked.shape == (1, 51)


def test_checkpoints_that_cannot_be_trusted_are_refused(tmp_path):
    path = tmp_path / "checkpoint.pt"
    for content, cause in (
        ({"format": Trap(tmp_path / "sprung")}, "refused"),
        ({"format": 99}, "newer"),
        ([], "convert"),
    ):
        torch.save(content, path)
        with pytest.raises(ValueError, match=cause):
            models.load_encoder(tmp_path)
    assert not (tmp_path / "sprung").exists()


def test_loading_is_strict(trained):
    checkpoint = models.load_checkpoint(trained / "dae")
    del checkpoint["weights"]["encoder.norm.bias"]
    with pytest.raises(RuntimeError, match="norm.bias"):
        models.load_encoder(checkpoint)


USES = {
    "fps_knn": "fps_knn.chamfer(x, fps_knn.gather(x, fps_knn.fps(x, 8)))",
    "corruptions": "corruptions.corrupt(x, 'affine+drop_local')",
    "models": "models.load_encoder(sys.argv[1])(x)",
    "point_dae": "point_dae.build(models.load_encoder(sys.argv[1]), point_dae.Config())(x).losses['loss']",
    "point_rae": "point_rae.PointRAE(models.load_encoder(sys.argv[1]), point_rae.Config(target='points'))(x).regressed",
    "classifier": "classifier.Classifier(models.load_encoder(sys.argv[1]), classifier.Config(3))(x)",
    "segmenter": "segmenter.Segmenter(models.load_encoder(sys.argv[1]), segmenter.Config(((0,),)))(x, torch.zeros(2))",
    "boxes": "boxes.overlap(torch.rand(6), torch.rand(6))[1]",
    "detr": "detr.Detector(models.DetrEncoder(models.EncoderConfig('detr', 128, 24)), detr.Config(3, 4))(x).boxes",
    "tokenizer": "tokenizer.Tokenizer(tokenizer.Config(codes=8, hidden=4, vit_depth=0))(x, 0)['loss']",
}


@pytest.mark.parametrize("name", USES)
def test_a_file_works_with_only_those_its_docstring_names(name, trained, tmp_path):
    sentence = importlib.import_module(name).__doc__.split("Copy this file")[1].split(". ")[0].split(".\n")[0]
    files = [name, *(word.split(".")[0] for word in sentence.split() if ".py" in word)]
    for file in files:
        shutil.copy(ROOT / f"{file}.py", tmp_path)
    absent = "triton tqdm h5py sklearn scipy matplotlib safetensors huggingface_hub trimesh".split()
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import torch, {', '.join(files)}\n"
    code += f"x = torch.randn(2, 128, 3); assert {USES[name]}.isfinite().all()"
    subprocess.run([sys.executable, "-E", "-c", code, trained / "dae"], cwd=tmp_path, check=True)


@pytest.mark.parametrize("shape", [(2, 1, 1), (3, 9, 5), (2, 4, 7, 16)])
def test_max_pool_and_its_gradient(shape):
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    for view in x, x.mT:
        ours, plain = models.max_pool(view), view.amax(-2)
        weights = torch.randn_like(plain)
        assert torch.equal(ours, plain)
        assert torch.equal(*(torch.autograd.grad(y, x, weights)[0] for y in (ours, plain)))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_neighbour_max_of_cpu_and_gpu(dtype):
    x = torch.randperm(2 * 30 * 4).view(2, 30, 4).to(dtype).requires_grad_()  # no ties
    graph, weights = torch.rand(2, 30, 30).argsort()[..., :5], torch.randint(4, x.shape).to(dtype)
    plain = torch.stack([cloud[index].amax(1) for cloud, index in zip(x, graph, strict=True)])
    (gradient,) = torch.autograd.grad(plain, x, weights)
    for form in models.neighbour_max, models.bag_max:
        assert torch.equal(form(x, graph), plain)
        assert torch.equal(torch.autograd.grad(form(x, graph), x, weights)[0], gradient)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_dgcnn_in_half_precision_finds_the_statistics_and_gradients_of_fp32(dtype, monkeypatch):
    exact, points, graphs = demo_encoder("dgcnn", width=8), 30 + sphere(4, 256), []
    rounded, knn, weights = copy.deepcopy(exact), fps_knn.knn, torch.randn(4, exact.dim)
    monkeypatch.setattr(fps_knn, "knn", lambda *given: graphs.append(knn(*given)) or graphs[-1])
    exact(points).backward(weights)
    monkeypatch.setattr(fps_knn, "knn", lambda *_: graphs.pop(0))
    with torch.autocast("cpu", dtype):
        features = rounded(points)
    features.backward(weights.to(dtype))
    torch.testing.assert_close(rounded.state_dict(), exact.state_dict(), rtol=0.01, atol=0.01)
    for a, b in zip(rounded.parameters(), exact.parameters(), strict=True):
        assert torch.cosine_similarity(a.grad.flatten(), b.grad.flatten(), 0) > 0.8


@pytest.mark.parametrize(
    ("dtype", "stream", "error"), [(torch.float16, torch.float16, 0.005), (torch.bfloat16, torch.float32, 0.04)]
)
def test_twelve_blocks_in_half_precision_stay_near_float64(dtype, stream, error):
    rounded, points = demo_encoder("transformer", depth=12, class_token=True).eval(), sphere(2, 128)
    exact, (centers, _) = copy.deepcopy(rounded).double(), rounded.group(points).cut(points)
    tokens, weights = torch.randn(2, 16, rounded.dim).to(dtype), torch.randn(2, 17, rounded.dim)
    with torch.autocast("cpu", dtype):
        found = rounded.attend(centers, tokens)
    expected = exact.attend(centers.double(), tokens.double())
    assert found.dtype == stream and (found - expected).norm() < error * expected.norm()

    def gradient(output, encoder):
        parts = torch.autograd.grad((output * weights).sum(), [encoder.cls_token, *encoder.stack.parameters()])
        return torch.cat([part.flatten() for part in parts])

    found, expected = gradient(found, rounded), gradient(expected, exact)
    assert (found - expected).norm() < error * expected.norm()


@pytest.mark.slow
def test_a_transformer_compiles_whole_in_fp16():
    encoder = demo_encoder("transformer", class_token=True)
    with torch.autocast("cpu", torch.float16):
        in_one_graph(lambda points: encoder(points).float().square().mean(), sphere(2, 128))


# In someone else's repository

EVERY_ENCODER = pytest.mark.parametrize("name", models.ENCODERS)


def demo_encoder(name, **sizes):
    encoder = models.build_encoder(replace(presets.encoder("demo", name, "dae"), drop_path=0, dropout=0, **sizes))
    for norm in norms(encoder):  # gains of both signs, and statistics that matter
        for tensor in norm.weight.data, norm.bias.data, norm.running_mean:
            tensor.normal_(std=0.5)
    return encoder


def norms(module):
    return [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm1d)]


@EVERY_ENCODER
def test_local_features_are_what_is_pooled(name):
    encoder, points = demo_encoder(name, pooling="sum").eval(), sphere(2, 256)  # the papers' pooling
    positions, features = encoder.local_features(points)
    assert positions.shape == (*features.shape[:2], 3)
    assert (positions[:, :, None] == points[:, None]).all(-1).any(-1).all()
    peak, mean = features.amax(1), features.mean(1)
    pooled = mean + peak if encoder.on_patches else mean if name == "point_transformer" else peak
    torch.testing.assert_close(encoder(points), pooled, rtol=1e-4, atol=1e-4)


@EVERY_ENCODER
def test_sync_batch_norm_changes_nothing_in_one_process(name):
    encoder, points = demo_encoder(name).double(), sphere(3, 128).double()
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(encoder))
    assert not norms(converted)
    for training in True, False:
        torch.testing.assert_close(converted.train(training)(points), encoder.train(training)(points))
        torch.testing.assert_close(converted.state_dict(), encoder.state_dict())


@EVERY_ENCODER
def test_norms_in_eval_mode_are_frozen(name):
    encoder, points = demo_encoder(name), sphere(3, 128)
    before = copy.deepcopy(encoder).eval()
    for norm in norms(encoder):
        norm.eval()
    torch.testing.assert_close(encoder(points), before(points))
    torch.testing.assert_close(encoder.state_dict(), before.state_dict(), rtol=0, atol=0)


def test_update_bn_averages_over_batches():
    encoder, batches = demo_encoder("dgcnn").double(), [sphere(2, 64).double() * i for i in (1, 2, 3)]
    reference = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(encoder))  # these norms see the edges
    for model in encoder, reference:
        torch.optim.swa_utils.update_bn(batches, model)
    torch.testing.assert_close(encoder.state_dict(), reference.state_dict())


@EVERY_ENCODER
def test_half_weights(name):
    encoder, points = demo_encoder(name).eval(), sphere(2, 128).half()
    expected = encoder(points.float())
    features = encoder.half()(points)
    assert features.dtype == torch.half and (features - expected).norm() < 0.02 * expected.norm()
    encoder.train()(points).sum().backward()


def exported(encoder):
    batch = {0: torch.export.Dim("batch")}
    return torch.export.export(encoder, (sphere(2, 128),), dynamic_shapes=(batch,))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["transformer", "dgcnn", "pointnet", "detr"])
def test_export_takes_any_batch_size(name):
    encoder = demo_encoder(name).eval()
    program = exported(encoder)
    assert "point_ssl" not in str(program.graph), "it must run without these files"
    for points in sphere(1, 128), sphere(5, 128):
        torch.testing.assert_close(program.module()(points), encoder(points), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["transformer", "dgcnn"])
def test_onnx_takes_any_batch_size(name):
    pytest.importorskip("onnxscript")
    pytest.importorskip("onnxruntime")
    encoder = demo_encoder(name).eval()
    program = torch.onnx.export(exported(encoder), verbose=False)
    for points in sphere(1, 128), sphere(5, 128):
        torch.testing.assert_close(program(points)[0], encoder(points), rtol=1e-4, atol=1e-4)


def test_a_new_encoder_is_a_class_and_an_entry(monkeypatch):
    class Mine(models.Transformer):
        pass

    sizes = replace(presets.encoder("demo", "transformer", "dae"), encoder="mine")
    monkeypatch.setitem(models.ENCODERS, "mine", models.Architecture(Mine, sizes))
    encoder = models.build_encoder(sizes)
    assert "local" in point_dae.build(encoder, point_dae.Config())(sphere(2, 128)).losses
    assert "alignment" in point_rae.PointRAE(encoder, point_rae.Config(target="points"))(sphere(2, 128)).losses
    with pytest.raises(fps_knn.InputError, match="heads"):
        replace(sizes, heads=7)


# Short runs


@pytest.mark.parametrize("name", ["pointnet2", "hierarchical"])
def test_a_position_start_keeps_features_on_the_shape_and_off_the_sampling(name):
    """In training mode, two samplings of one shape should lie closer together than with PyTorch's own start."""
    shapes = torch.from_numpy(support.clouds(range(10), 1024)).float()
    shapes = shapes / shapes.norm(dim=-1).amax(1)[:, None, None]
    shapes[:, 512] = shapes[:, 0]  # FPS begins at the same point

    def noise(init):
        torch.manual_seed(0)
        encoder = models.build_encoder(replace(presets.encoder("small", name, "dae"), init=init, drop_path=0))
        first, second = encoder(torch.cat(shapes.chunk(2, 1))).chunk(2)
        return (first - second).square().mean() / first.var(0).mean()

    assert noise("position") < 0.7 * noise("torch")


@pytest.mark.parametrize(("coarsest", "kept"), [(1, 1), (16, 16)])
def test_point_transformer_keeps_its_floor_of_points(coarsest, kept):
    encoder, points = demo_encoder("point_transformer", coarsest=coarsest, pooling="max").eval(), sphere(2, 256)
    features = encoder.local_features(points).features
    assert features.shape[1] == kept and torch.equal(encoder(points), features.amax(1))
