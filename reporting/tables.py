"""The papers' tables and figures: the runs behind each cell, and the figure the paper gives for it.

A cell is what its table, its row and its column say together. reproduce.py runs cells; comparison.py fills them in.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from harness import presets

NONE = None  # the paper gives no figure


class Cell(NamedTuple):
    pre: str = ""  # flags of pretrain.py
    post: str = ""  # flags of the stage
    stage: str = ""
    data: str = ""
    metric: str = ""  # a key of result.json, with / between levels
    scratch: bool = False  # no pre-training: `pre` only names the recipe and the encoder

    def merge(self, other: Cell) -> Cell:
        """Flags add up, with the other's last; any other field of the other's replaces this one's."""
        given = self._replace(**{name: value for name, value in other._asdict().items() if value})
        return given._replace(pre=f"{self.pre} {other.pre}".strip(), post=f"{self.post} {other.post}".strip())

    def pretraining(self, preset: str) -> dict[str, str]:
        """`pre`, with a number of epochs scaled from the paper's 300 to the preset's length."""
        flags = {"method": "dae", "encoder": "transformer"} | as_dict(self.pre)
        if "epochs" in flags:
            usual = presets.values(preset, "pretrain").get("epochs", 300)
            flags["epochs"] = str(max(int(flags["epochs"]) * usual // 300, 1))
        return flags


def as_dict(flags: str) -> dict[str, str]:
    """`--mask-ratio 0.5 0.8 --tnets` -> {"mask_ratio": "0.5 0.8", "tnets": "True"}."""
    pairs = (flag.strip().partition(" ") for flag in flags.split("--")[1:])
    return {name.replace("-", "_"): value or "True" for name, _, value in pairs}


class Entry(NamedTuple):
    row: str
    column: str
    cell: Cell
    figure: float | None  # the paper's


Row = tuple[str, Cell, *tuple[float | None, ...]]  # its label, its Cell, and the paper's figure in each column


@dataclass(frozen=True)
class Table:
    title: str
    base: Cell
    columns: dict[str, Cell]
    rows: list[Row]
    picture: str = ""  # a command of visualize.py, given the table's runs

    def cells(self) -> Iterator[Entry]:
        for label, row, *figures in self.rows:
            for (heading, column), figure in zip(self.columns.items(), figures, strict=True):
                yield Entry(label, heading, Cell(metric="accuracy").merge(self.base).merge(column).merge(row), figure)


def pre(flags: str) -> Cell:
    return Cell(pre=flags)


def corruption(name: str) -> Cell:
    return pre(f"--corruption {name}")


OURS, SCRATCH, MAE = Cell(), Cell(scratch=True), pre("--method mae")
SVM, FULL = Cell(stage="probe", data="obj_bg"), Cell(stage="finetune", data="obj_bg")
POINTNET, DGCNN, ST, HT = (pre(f"--encoder {name}") for name in ("pointnet", "dgcnn", "transformer", "hierarchical"))
DGCNN_300 = pre("--encoder dgcnn --epochs 300")  # ablations pre-train it for 300 epochs, the headline for 1,200
SCANS = {"OBJ-BG": Cell(data="obj_bg"), "OBJ-ONLY": Cell(data="obj_only"), "PB-T50-RS": Cell(data="pb_t50_rs")}
FEW_SHOT = {
    f"{way}-way {shot}-shot": Cell(stage="fewshot", metric=f"few_shot/{way}-way {shot}-shot/accuracy")
    for way in (5, 10)
    for shot in (10, 20)
}
PROTOCOLS = {"FULL": OURS, "LINEAR": Cell(post="--protocol linear"), "MLP-3": Cell(post="--protocol mlp3")}
RAE = Cell("--method rae", stage="finetune", data="pb_t50_rs")
PARTS = Cell(stage="segment", data="shapenetpart")
KINDS = "scale", "jitter", "dropout_global", "dropout_local", "add_global", "add_local", "rotate"
LOSS = {"Final loss": Cell(stage="pretrain", metric="loss")}

# fmt: off
TABLES = {
    "dae-1": Table("Point-DAE, Table I: corruptions, by linear SVM on OBJ-BG", SVM,
        {"PointNet": POINTNET, "PointNet++": pre("--encoder pointnet2"), "DGCNN": DGCNN_300}, [
        *((name, corruption(name), *figures) for name, figures in {
            "none": (75.7, 76.2, 77.1), "drop_global": (74.4, 77.3, 76.4), "scan": (77.0, 78.1, 78.9),
            "drop_patch": (72.7, 80.6, 77.4), "drop_local": (73.6, 78.5, 80.8), "add_global": (73.6, 77.5, 77.3),
            "add_local": (74.9, 76.5, 77.2), "jitter": (76.0, 76.1, 78.0), "shear": (75.6, 77.7, 79.4),
            "rotate_z": (73.9, 77.9, 79.2), "translate": (75.1, 78.6, 81.2), "scale": (77.2, 79.9, 80.4),
            "reflect": (78.3, 81.8, 82.8), "rotate": (76.2, 80.6, 82.8), "affine": (77.4, 84.9, 84.4),
            "affine+drop_patch": (74.8, 86.0, 84.8), "affine+drop_local": (75.6, 87.0, 85.5)}.items()),
        ("supervised", pre("--method supervised"), 78.3, 87.0, 86.8)]),
    "dae-2": Table("Point-DAE, Table II: corruptions on Transformers, by linear SVM on OBJ-BG", SVM,
        {"Standard": ST, "Point Transformer": pre("--encoder point_transformer")}, [
        ("none", corruption("none"), 76.9, 77.6),
        ("drop_patch", corruption("drop_patch"), 82.7, 83.2),
        ("affine", corruption("affine"), 79.8, 81.9),
        ("affine+drop_patch", corruption("affine+drop_patch"), 84.6, 86.1)]),
    "dae-3": Table("Point-DAE, Table III: linear SVM on ModelNet40", SVM._replace(data="modelnet40"),
        {"Accuracy": OURS}, [
        ("Point-DAE, PointNet", POINTNET, 89.4), ("Point-DAE, DGCNN", DGCNN, 92.1),
        ("Point-MAE", MAE, 90.6), ("Point-DAE, Transformer", ST, 92.2),
        ("Point-M2AE", HT.merge(MAE), 92.9), ("Point-DAE, hierarchical", HT, 93.1)]),
    "dae-4a": Table("Point-DAE, Table IV (a): OBJ-BG", FULL, {"PointNet": POINTNET, "DGCNN": DGCNN}, [
        ("From scratch", SCRATCH, 73.3, 82.4),
        ("Point-DAE, fine-tuned", OURS, 80.2, 92.1),
        ("Point-DAE, linear SVM", SVM, 78.1, 87.9)]),
    "dae-4b": Table("Point-DAE, Table IV (b): ScanObjectNN", FULL, SCANS, [
        ("Transformer from scratch", SCRATCH, 79.86, 80.55, 77.24),
        ("Point-MAE", MAE, 90.02, 88.29, 85.18),
        ("Point-DAE", OURS, 93.63, 92.77, 88.69),
        ("Hierarchical from scratch", HT.merge(SCRATCH), 82.31, 81.57, 79.35),
        ("Point-M2AE", HT.merge(MAE), 91.22, 88.81, 86.43),
        ("Point-DAE, hierarchical", HT, 93.86, 93.07, 89.31),
        ("Point-MAE, linear SVM", MAE._replace(stage="probe"), 80.13, 80.62, 70.41),
        ("Point-DAE, linear SVM", Cell(stage="probe"), 84.62, 84.73, 74.62)]),
    "dae-5": Table("Point-DAE, Table V: ModelNet-C, with DGCNN", DGCNN._replace(stage="robustness", data="modelnet40"),
        {"Accuracy": OURS, "mCE": Cell(metric="mce"), **{kind: Cell(metric=f"ce/{kind}") for kind in KINDS}}, [
        ("From scratch", SCRATCH, 92.6, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0),
        ("Point-DAE", OURS, 93.3, 0.835, 0.957, 0.883, 0.944, 0.841, 0.668, 0.815, 0.736)]),
    "dae-6": Table("Point-DAE, Table VI: rotations, with DGCNN", DGCNN._replace(stage="robustness"),
        {"z/z": Cell(post="--setting z"), "SO(3)/SO(3)": Cell(post="--setting so3")}, [
        ("ModelNet40, from scratch", Cell(data="modelnet40", scratch=True), 90.1, 88.3),
        ("ModelNet40, Point-DAE", Cell(data="modelnet40"), 91.6, 89.3),
        ("OBJ-BG, from scratch", Cell(data="obj_bg", scratch=True), 79.9, 79.4),
        ("OBJ-BG, Point-DAE", Cell(data="obj_bg"), 88.3, 85.6)]),
    "dae-7": Table("Point-DAE, Table VII: instance mIoU on ShapeNetPart", PARTS._replace(metric="instance_miou"),
        {"PointNet": pre("--encoder pointnet_seg"), "DGCNN": pre("--encoder dgcnn_seg"), "Transformer": ST}, [
        ("From scratch", SCRATCH, 82.2, 85.2, 85.1), ("Point-DAE", OURS, 84.8, 86.0, 86.4)]),
    "dae-8": Table("Point-DAE, Table VIII: ScanNet", Cell("--encoder detr", stage="detect", data="scannet"),
        {"AP25": Cell(metric="ap25"), "AP50": Cell(metric="ap50")}, [
        ("From scratch", SCRATCH, 62.1, 37.9), ("Point-MAE", MAE, 63.3, 40.4), ("Point-DAE", OURS, 64.1, 42.8)]),
    "dae-9a": Table("Point-DAE, Table IX (a): few-shot on ModelNet40", Cell(data="modelnet40"), FEW_SHOT, [
        ("PointNet from scratch", POINTNET.merge(SCRATCH), 52.0, 57.8, 46.6, 35.2),
        ("PointNet, Point-DAE", POINTNET, 93.0, 94.9, 86.7, 92.1),
        ("DGCNN from scratch", DGCNN.merge(SCRATCH), 31.6, 40.8, 19.9, 16.9),
        ("DGCNN, Point-DAE", DGCNN, 96.7, 97.7, 93.0, 95.6),
        ("Transformer from scratch", SCRATCH, 87.8, 93.3, 84.6, 89.4),
        ("Point-MAE", MAE, 96.3, 97.8, 92.6, 95.0),
        ("Transformer, Point-DAE", OURS, 96.8, 98.3, 93.2, 95.6)]),
    "dae-9b": Table("Point-DAE, Table IX (b): few-shot on OBJ-BG", Cell(data="obj_bg"), FEW_SHOT, [
        ("PointNet from scratch", POINTNET.merge(SCRATCH), 57.6, 61.4, 41.3, 43.8),
        ("PointNet, Point-DAE", POINTNET, 71.3, 74.5, 59.6, 66.2),
        ("DGCNN from scratch", DGCNN.merge(SCRATCH), 62.0, 67.8, 37.8, 41.8),
        ("DGCNN, Point-DAE", DGCNN, 84.5, 88.2, 76.4, 81.6),
        ("Transformer from scratch", SCRATCH, 62.6, 69.8, 48.6, 57.8),
        ("Point-MAE", MAE, 74.5, 83.9, 69.0, 77.6),
        ("Transformer, Point-DAE", OURS, 84.8, 88.1, 76.4, 81.0)]),
    "dae-10": Table("Point-DAE, Table X: objectives, on OBJ-BG", ST, {"Linear SVM": SVM, "Fine-tuned": FULL}, [
        ("A1: whole cloud", pre("--objective whole"), 83.56, 91.01),
        ("A2: global", pre("--objective global"), 82.51, 89.75),
        ("A3: local", pre("--objective local"), 80.35, 91.16),
        ("A4: local + global", OURS, 84.62, 93.63)]),
    "dae-11": Table("Point-DAE, Table XI: decoders, by linear SVM on OBJ-BG", SVM, {"Accuracy": OURS}, [
        ("B1: DGCNN, folding", DGCNN_300.merge(pre("--global-decoder fold")), 80.0),
        ("B2: DGCNN, FC", DGCNN_300, 85.5),
        ("B3: global folding, local FC", pre("--global-decoder fold --local-decoder fc"), 79.0),
        ("B4: global folding, local folding", pre("--global-decoder fold"), 81.2),
        ("B5: global FC, local FC", pre("--local-decoder fc"), 83.8),
        ("B6: global FC, local folding", OURS, 84.6)]),
    "dae-12": Table("Point-DAE, Table XII: masking, by linear SVM on OBJ-BG", SVM, {"DGCNN": DGCNN_300}, [
        ("View", corruption("view"), 78.9),
        ("Fixed-sized", corruption("drop_patch"), 79.5),
        ("Random-sized", corruption("drop_local"), 81.3)]),
    "dae-13": Table("Point-DAE, Table XIII: augmenting or denoising, by linear SVM on OBJ-BG", SVM,
        {"DGCNN": DGCNN_300, "Transformer": ST}, [
        ("C1: both augment", pre("--denoise none"), 77.1, 76.9),
        ("C2: masking is denoised", pre("--denoise masking"), 81.8, 83.0),
        ("C3: both are denoised", OURS, 85.5, 84.6)]),
    "dae-14": Table("Point-DAE, Table XIV and Fig. 11: saliency, on OBJ-BG", OURS,
        {"CD": Cell(stage="saliency", data="obj_bg", metric="saliency_cd"), "Linear SVM": SVM}, [
        ("DGCNN, affine", DGCNN_300.merge(corruption("affine")), 5.52, 84.4),
        ("DGCNN, masking", DGCNN_300.merge(corruption("drop_local")), 6.71, 80.8),
        ("DGCNN, both", DGCNN_300, 5.96, 85.5),
        ("Transformer, affine", corruption("affine"), 4.98, 79.8),
        ("Transformer, masking", corruption("drop_patch"), 5.61, 82.7),
        ("Transformer, both", OURS, 5.17, 84.6)], picture="saliency"),
    "dae-15": Table("Point-DAE, Table XV: T-Nets, by linear SVM on OBJ-BG", SVM, {"PointNet": POINTNET}, [
        ("With T-Nets", pre("--tnets"), 73.8), ("Without", OURS, 77.4)]),
    "dae-fig2": Table("Point-DAE, Fig. 1 and 2: the corruptions", OURS, {}, [], picture="corruptions"),
    "dae-fig5": Table("Point-DAE, Fig. 5: loss curves by objective", OURS, LOSS, [
        ("Global", pre("--objective global"), NONE),
        ("Local", pre("--objective local --local-decoder fc"), NONE),
        ("Local + global", pre("--local-decoder fc"), NONE)], picture="curves"),
    "dae-fig6": Table("Point-DAE, Fig. 6: pre-training length, by linear SVM on OBJ-BG", SVM,
        {"DGCNN": DGCNN, "Transformer": ST}, [
        (f"{epochs / 300:g} × the usual length", pre(f"--epochs {epochs}"), *figures) for epochs, figures in {
            150: (83.5, 83.9), 300: (85.5, 84.6), 600: (86.9, NONE), 1200: (87.9, NONE), 3000: (88.0, NONE)}.items()]),
    "dae-fig7": Table("Point-DAE, Fig. 7: poses, with DGCNN, by linear SVM on OBJ-BG", SVM.merge(DGCNN_300),
        {name: corruption(name) for name in ("none", "drop_local", "affine", "affine+drop_local")}, [
        ("Random", pre("--pose random"), 74.4, 76.1, 80.4, 81.0),
        ("SVD", pre("--pose svd"), 75.0, 79.0, 81.4, 82.4),
        ("Manual", OURS, 77.4, 79.5, 84.4, 85.5)]),
    "dae-fig8": Table("Point-DAE, Fig. 8: λ, by linear SVM on OBJ-BG", SVM, {"Transformer": ST}, [
        (str(weight), pre(f"--global-weight {weight}"), 84.6 if weight == 0.005 else NONE)
        for weight in (1e-5, 1e-4, 0.001, 0.005, 0.03, 0.3)]),
    "dae-fig9": Table("Point-DAE, Fig. 9: reconstructions", OURS, LOSS, [
        ("DGCNN", DGCNN, NONE), ("Transformer", ST, NONE)], picture="reconstruct"),
    "dae-fig10": Table("Point-DAE, Fig. 10: DGCNN's reconstructions by corruption", DGCNN_300, LOSS, [
        (name, corruption(name), NONE) for name in ("drop_local", "affine", "affine+drop_local")], "reconstruct"),

    "rae-1": Table("Point-RAE, Table 1: ScanObjectNN", RAE, SCANS, [
        ("From scratch", SCRATCH, 79.86, 80.55, 77.24),
        ("FULL", OURS, 95.53, 93.63, 90.28),
        ("LINEAR", PROTOCOLS["LINEAR"], 86.15, 86.31, 78.25),
        ("MLP-3", PROTOCOLS["MLP-3"], 88.31, 89.53, 83.01)]),
    "rae-2": Table("Point-RAE, Table 2: ModelNet40", RAE._replace(data="modelnet40"),
        {"Without voting": OURS, "With voting": Cell(metric="voting_accuracy")}, [
        ("From scratch", SCRATCH, 91.4, 91.8), ("Point-RAE", OURS, 94.0, 94.1)]),
    "rae-3": Table("Point-RAE, Table 3: few-shot on ModelNet40", RAE._replace(data="modelnet40"), FEW_SHOT, [
        ("From scratch", SCRATCH, 87.8, 93.3, 84.6, 89.4), ("Point-RAE", OURS, 97.3, 98.7, 93.3, 95.8)]),
    "rae-4a": Table("Point-RAE, Table 4 (a): regressor depth, on PB-T50-RS", RAE, PROTOCOLS, [
        ("2", pre("--regressor-depth 2"), 89.89, 78.16, 82.79),
        ("4", pre("--regressor-depth 4"), 90.28, 78.55, 83.16),
        ("8", pre("--regressor-depth 8"), 90.06, 78.58, 83.20),
        ("12", pre("--regressor-depth 12"), 89.93, 78.63, 83.18)]),
    "rae-4b": Table("Point-RAE, Table 4 (b): decoder depth, on PB-T50-RS", RAE, PROTOCOLS, [
        ("0", pre("--decoder-depth 0"), 89.05, 77.81, 82.52),
        ("1", pre("--decoder-depth 1"), 89.98, 78.46, 82.78),
        ("2", pre("--decoder-depth 2"), 90.28, 78.55, 83.16),
        ("4", pre("--decoder-depth 4"), 90.03, 78.48, 83.20)]),
    "rae-4c": Table("Point-RAE, Table 4 (c): regressor and decoder, on PB-T50-RS", RAE, PROTOCOLS, [
        ("Neither", pre("--regressor-depth 0 --decoder-depth 0"), 88.89, 76.31, 81.29),
        ("Decoder only", pre("--regressor-depth 0"), 89.42, 77.86, 82.53),
        ("Regressor only", pre("--decoder-depth 0"), 89.59, 77.65, 83.01),
        ("Both", OURS, 90.28, 78.55, 83.16)]),
    "rae-5": Table("Point-RAE, Table 5 and Fig. 4: read-outs, on PB-T50-RS", RAE, PROTOCOLS, [
        ("(a)", Cell(post="--readout a"), 89.58, 78.26, 82.96),
        ("(b)", Cell(post="--readout b"), 90.28, 78.38, 83.10),
        ("(c)", Cell(post="--readout c"), 89.07, 78.55, 83.06),
        ("(d)", Cell(post="--readout d"), 89.89, 78.53, 83.16)]),
    "rae-6": Table("Point-RAE, Table 6: ShapeNetPart", RAE.merge(PARTS),
        {"Class mIoU": Cell(metric="class_miou"), "Instance mIoU": Cell(metric="instance_miou")}, [
        ("From scratch", SCRATCH, 83.42, 85.10), ("Point-RAE", OURS, 84.71, 86.28)]),
    "rae-7": Table("Point-RAE, Table 7: mask ratio, on PB-T50-RS", RAE, PROTOCOLS, [
        ("0.2", pre("--mask-ratio 0.2"), 89.34, 77.65, 82.34),
        ("0.4", pre("--mask-ratio 0.4"), 89.21, 77.81, 82.26),
        ("0.6", pre("--mask-ratio 0.6"), 89.78, 78.11, 82.76),
        ("0.8", OURS, 90.28, 78.55, 83.16)]),
    "rae-8": Table("Point-RAE, Table 8: alignment loss, on PB-T50-RS", RAE, PROTOCOLS, [
        ("NT-Xent", pre("--alignment nt_xent"), 89.01, 76.81, 82.08),
        ("InfoNCE", pre("--alignment info_nce"), 89.21, 77.28, 82.16),
        ("MSE", pre("--alignment mse"), 88.34, 76.31, 81.52),
        ("Cosine", OURS, 90.28, 78.55, 83.16)]),
    "rae-fig3": Table("Point-RAE, Fig. 3: training with and without the regressor", RAE,
        {"Reconstruction loss": Cell(stage="pretrain", metric="reconstruction"), "Encoder": Cell(post="--readout a")}, [
        ("With", OURS, 0.053, NONE), ("Without", pre("--regressor-depth 0"), 0.060, NONE)], picture="curves"),
    "rae-fig5": Table("Point-RAE, Fig. 5: reconstructions", RAE, LOSS, [
        ("With the regressor", OURS, NONE), ("Without", pre("--regressor-depth 0"), NONE)], picture="reconstruct"),
    "rae-extra": Table("In neither paper: Point-RAE without a tokenizer, on PB-T50-RS", RAE, PROTOCOLS, [
        ("Point-RAE", OURS, 90.28, 78.55, 83.16),
        ("Without a tokenizer", pre("--target points"), NONE, NONE, NONE)]),
}
# fmt: on
