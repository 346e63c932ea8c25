import pytest
from support import refused, write_modelnet

import fewshot
import reproduce
from harness import presets
from loaders import synthetic
from reporting import comparison, results, seeds, tables


def test_a_table_without_its_data_is_refused_before_training(tmp_path):
    flags = ["--data", write_modelnet(tmp_path / "m", "dat"), "--out", tmp_path / "runs", "--preset", "demo"]
    assert "has no obj_bg" in refused(reproduce, "dae-3", "dae-15", *flags) and not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_every_table_and_figure_at_demo_size(tmp_path, monkeypatch):
    monkeypatch.setattr(synthetic, "SHAPE_SPLITS", (200, 0, 20))
    monkeypatch.setattr(synthetic, "ROOM_SPLITS", (8, 0, 4))
    monkeypatch.setattr(synthetic.shapes, "__defaults__", (128,))
    monkeypatch.setattr(synthetic.rooms, "__defaults__", (512,))
    shorter = {("pretrain|pretrain",): {"epochs": 2, "batch_size": 100}}
    shorter[("finetune|robustness|saliency|fewshot|segment|detect",)] = {"epochs": 1, "batch_size": 100}
    monkeypatch.setitem(presets.PRESETS, "demo", presets.DEMO | shorter)
    monkeypatch.setattr(fewshot, "FOLDS", 2)
    reproduce.main(["all", "--preset", "demo", "--out", tmp_path])
    groups, text = seeds.gather(results.collect(tmp_path)), (tmp_path / "report.md").read_text()
    for name, table in tables.TABLES.items():
        assert f"## {table.title}" in text and (tmp_path / f"{name}.png").exists() == bool(table.picture)
        for row, column, cell, _ in table.cells():
            found = [group for group in groups if comparison.fills(group.first, cell)]
            figures = {figure for group in found for figure in group.values(*cell.metric.split("/"))}
            assert len(figures) == 1, (name, row, column)
    assert "Ours / the paper's" not in text


def test_a_foreign_list_of_tables_is_kept(tmp_path):
    (tmp_path / "tables.json").write_text('{"mine": 1}')
    assert "did not write" in refused(reproduce, "dae-8", "--preset", "demo", "--out", tmp_path)
    assert (tmp_path / "tables.json").read_text() == '{"mine": 1}'
