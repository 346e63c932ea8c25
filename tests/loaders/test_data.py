import os
import pickle
import shutil

import numpy as np
import pytest
import support
import torch
from support import SHARED, Trap, needs_shared, write_folder, write_modelnet

from loaders import data, layouts, readers, sources


def normalised(points):
    centred = points - points.mean(1, keepdims=True)
    return centred / np.linalg.norm(centred, axis=2, keepdims=True).max(1, keepdims=True)


def expected():
    _, points, labels = zip(*support.splits(), strict=True)
    return np.concatenate(points), np.concatenate(labels).tolist()


@pytest.mark.parametrize("release", ["text", "dat", "hdf5"])
def test_modelnet_releases(tmp_path, release):
    write_modelnet(tmp_path / "wrapper" / "release", release)
    dataset, (points, labels) = data.load(tmp_path), expected()
    assert (dataset.name, dataset.train_size, dataset.labels.tolist()) == ("modelnet40", 12, labels)
    assert dataset.classes[:2] == ["airplane", "bathtub"] and not dataset.describe()["official"]
    np.testing.assert_allclose(dataset.points, normalised(points), atol=1e-5)


@pytest.mark.parametrize(("lists", "train_size"), [(True, 12), (False, 18)])
def test_shapenet(tmp_path, lists, train_size):
    dataset = data.load(support.write_shapenet(tmp_path / "ShapeNet55", lists))
    assert (dataset.name, dataset.train_size, len(dataset.points)) == ("shapenet55", train_size, 18)
    assert dataset.classes == ["02691150", "02691151", "02691152"]


@pytest.mark.parametrize(("variant", "offset"), [(None, 1), ("obj_bg", 1), ("obj_only", 2), ("pb_t50_rs", 3)])
def test_scanobjectnn_is_used_as_stored(tmp_path, variant, offset):
    dataset = data.load(support.write_scanobjectnn(tmp_path), variant)
    assert not dataset.normalized and dataset.classes[10] == "bed"
    np.testing.assert_array_equal(dataset.points, expected()[0] + offset)


def test_few_shot_pickles(tmp_path):
    episode = data.from_source(layouts.episode(support.write_folds(tmp_path), 5, 20, 9))
    assert (episode.train_size, episode.test_size, episode.labels.max()) == (100, 10, 4)


@needs_shared
def test_real_files_of_the_official_layouts(tmp_path):
    assert data.load(SHARED / "samples" / "shapenet55").points.shape == (2, 8192, 3)
    shutil.copytree(SHARED / "samples" / "modelnet40_normal_resampled", tmp_path / "m", copy_function=shutil.copyfile)
    (tmp_path / "m").chmod(0o755)
    for split in sources.SPLITS:
        (tmp_path / "m" / f"modelnet40_{split}.txt").write_text("chair_0391\r\n\r\n")
    dataset = data.load(tmp_path)
    assert dataset.points.shape == (2, 10_000, 3) and dataset.classes[dataset.labels[0]] == "chair"


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_pickles_of_arrays_load(tmp_path, protocol):
    content = {"a": [np.arange(6, dtype=np.float32).reshape(2, 3).T, np.int32(4), (1, "x")]}
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(content, protocol))
    np.testing.assert_equal(sources.unpickle(tmp_path / "a.pkl"), content)


def test_a_pickle_cannot_run_code(tmp_path):
    root = write_modelnet(tmp_path / "m", "dat")
    for content in Trap(tmp_path / "sprung"), np.array([None]):
        (root / "modelnet40_test_8192pts_fps.dat").write_bytes(pickle.dumps(content))
        with pytest.raises(ValueError, match=r"modelnet40_test_8192pts_fps.dat: refused"):
            data.load(root)
    assert not (tmp_path / "sprung").exists()


def test_the_cache_is_used_and_notices_changes(tmp_path, monkeypatch):
    root = write_folder(tmp_path / "set")
    first, file = data.load(root), root / "bench" / "train" / "001.npy"
    with monkeypatch.context() as patch:
        patch.setattr(readers, "read", None)
        assert torch.equal(data.load(root).points, first.points)
    assert data.load(shutil.copytree(root, tmp_path / "copy")).fingerprint == first.fingerprint
    times = file.stat()
    np.save(file, np.load(file)[::-1])
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))  # the same size and date
    assert (second := data.load(root)).fingerprint != first.fingerprint
    file.unlink()
    assert data.load(root).train_size == second.train_size - 1


def test_all_bad_files_are_named_at_once(tmp_path):
    root = write_folder(tmp_path)
    home = root / "bench" / "train"
    (home / "empty.npy").touch()
    (home / "cut.npy").write_bytes((home / "001.npy").read_bytes()[:500])
    np.save(home / "dot.npy", np.ones((50, 3)))
    np.save(home / "flat.npy", np.ones((50, 2)))
    np.save(home / "code.npy", np.array([Trap(tmp_path / "sprung")]))
    with pytest.raises(ValueError, match="5 files") as error:
        data.load(root)
    assert all(f"{name}.npy: " in str(error.value) for name in ("empty", "cut", "dot", "flat", "code"))
    assert not (tmp_path / "sprung").exists()


def test_broken_official_sets_are_errors(tmp_path):
    (write_modelnet(tmp_path / "a", "hdf5") / "ply_data_train1.h5").unlink()
    (support.write_scanobjectnn(tmp_path / "b") / "h5_files" / "main_split" / "test_objectdataset.h5").unlink()
    support.write_hdf5(write_modelnet(tmp_path / "c", "hdf5") / "ply_data_test0.h5", support.clouds([0]), [40])
    (tmp_path / "d").mkdir()
    causes = {"a": "train1.h5: missing", "b": "test_objectdataset.h5: missing", "c": "label 40", "d": "neither"}
    for name, cause in (causes | {"e": "no such folder", ".": "several"}).items():
        with pytest.raises(ValueError, match=cause):
            data.load(tmp_path / name)


def test_stray_files_and_the_order_of_folders_do_not_matter(tmp_path):
    clean, other = write_folder(tmp_path / "clean"), tmp_path / "other"
    for file in clean.rglob("*.npy"):
        target = other / file.parent.name.capitalize() / file.parent.parent.name / file.name.upper()
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, target)
    for stray in ".DS_Store", "classes.txt", "Train/bench/._001.npy", "Train/bench/Thumbs.db", "Test/README.txt":
        (other / stray).write_text("not a cloud")
    assert data.load(other).fingerprint == data.load(clean).fingerprint


def test_folders_without_splits_or_labels(tmp_path):
    for i, cloud in enumerate(support.clouds(range(30))):
        for folder in tmp_path / "classes" / "ab"[i % 3 == 0], tmp_path / "flat":
            folder.mkdir(parents=True, exist_ok=True)
            np.save(folder / f"{i}.npy", cloud)
    dataset = data.load(tmp_path / "classes")
    assert dataset.labels[dataset.test].unique().tolist() == [0, 1] and len(dataset.points.unique(dim=0)) == 30
    assert data.load(shutil.copytree(tmp_path / "classes", tmp_path / "moved")).fingerprint == dataset.fingerprint
    flat = data.load(tmp_path / "flat")
    assert (flat.train_size, flat.classes) == (30, [])
    with pytest.raises(ValueError, match="two classes"):
        flat.require_labels()
    shutil.copy(tmp_path / "flat" / "0.npy", tmp_path / "classes")
    with pytest.raises(ValueError, match=r"0\.npy: lies outside any class folder"):
        data.load(tmp_path / "classes")


def test_clouds_of_any_size_keep_all_their_points(tmp_path):
    sizes = [40, 7, 100, 55]
    for i, size in enumerate(sizes):
        np.save(tmp_path / f"{i}.npy", support.clouds([i], size)[0])
    dataset = data.load(tmp_path)
    for i, size in enumerate(sizes):
        alone = torch.from_numpy(readers.prepare(np.load(tmp_path / f"{i}.npy")))
        assert torch.equal(dataset.points[i], alone[torch.arange(100) % size])
        assert torch.equal(data.to_count(dataset.points[i, None], 50), data.to_count(alone[None], 50))


def test_the_holdout_never_touches_the_test_split():
    dataset = data.load(None)
    held = dataset.holdout()
    assert torch.equal(held.points.unique(dim=0), dataset.points[dataset.train].unique(dim=0))
    assert held.labels[held.test].bincount().tolist() == [6] * 10


def test_the_demo_pre_trains_on_many_unlabelled_shapes_and_no_test_shape(demo_shapes):
    dataset = data.load(None)
    more = dataset.pretraining()
    assert dataset.labels[dataset.train].bincount().tolist() == [10] * 10
    assert dataset.labels[dataset.test].bincount().tolist() == [30] * 10
    assert more.train_size == 1300 and (more.labels[more.train] == sources.UNLABELLED).sum() == 1200
    assert len(torch.cat([more.points[more.train], dataset.points[dataset.test]]).unique(dim=0)) == 1600


def test_sampling_is_cached_for_large_sets(monkeypatch):
    points = torch.randn(700, 512, 3)
    dataset = data.load(None).subset(torch.arange(700) % 320, torch.arange(0), "large").with_points(points)
    sampled = data.at_count(dataset, 300, torch.device("cpu"))
    assert torch.equal(sampled[-2:], data.to_count(points[-2:], 300))
    monkeypatch.setattr(data, "to_count", None)
    assert torch.equal(data.at_count(dataset, 300, torch.device("cpu")), sampled)


def test_dated_file_names_are_not_taken_for_shapenet(tmp_path):
    for file in list(write_folder(tmp_path).rglob("*.npy")):
        file.rename(file.with_name(f"03042024-{file.name}"))
    assert (data.load(tmp_path).train_size, data.load(tmp_path).test_size) == (12, 6)


def test_text_clouds_beside_a_subfolder_are_not_dropped(tmp_path):
    (tmp_path / "old").mkdir()
    for name in "a.txt", "old/b.txt":
        np.savetxt(tmp_path / name, support.clouds([0])[0])
    with pytest.raises(ValueError, match=r"a\.txt: lies outside"):
        data.load(tmp_path)
