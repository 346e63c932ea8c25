import pytest
import torch

from loaders import synthetic

DEMO_SPLITS = synthetic.SHAPE_SPLITS


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POINT_SSL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def fewer_shapes():
    """Epochs are short without the unlabelled shapes, and there are labels enough for 20 shots."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(synthetic, "SHAPE_SPLITS", (320, 0, 200))
        yield


@pytest.fixture
def demo_shapes(monkeypatch):
    """The built-in shapes as users, and other processes, have them."""
    monkeypatch.setattr(synthetic, "SHAPE_SPLITS", DEMO_SPLITS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def trained(tmp_path_factory, private_cache):
    """Demo-size runs on the built-in shapes: dvae, rae, dae, dgcnn, and a classifier fine-tuned from dae."""
    from support import demo

    import dvae
    import finetune
    import pretrain

    home = tmp_path_factory.mktemp("trained")
    demo(dvae, home / "dvae")
    demo(pretrain, home / "rae", "--method", "rae", "--tokenizer", home / "dvae", "--epochs", 3)
    demo(pretrain, home / "dae", "--epochs", 3)
    demo(pretrain, home / "dgcnn", "--encoder", "dgcnn", "--epochs", 3)
    demo(finetune, home / "classifier", "--checkpoint", home / "dae", "--epochs", 12)
    return home
