import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POINT_SSL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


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
