#!/usr/bin/env bash
# Pre-train Point-RAE and Point-DAE, and score each beside its from-scratch baseline. --help lists the flags.
#
#   train MODEL RUN SCRIPT FLAGS...  runs the script on the pre-training data, into that RUN folder
#   score MODEL SCRIPTS...           runs each from MODEL's checkpoint, then from scratch, on every data set that suits
#
# MODEL is the name that --models takes. The cheapest comes first, so that there are results early.
set -eo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/harness/stages.sh"

# Point-DAE on the Transformer
train dae dae-transformer/pretrain pretrain.py --method dae --encoder transformer
score dae probe.py fewshot.py finetune.py

# Point-RAE: Stage I trains the tokenizer, and Stage II the encoder
train tokenizer dvae dvae.py
train rae rae-transformer/pretrain pretrain.py --method rae --tokenizer dvae
score rae probe.py fewshot.py finetune.py

# Only if --models names them: Point-MAE, and Point-RAE without a tokenizer
train mae mae-transformer/pretrain pretrain.py --method mae
score mae probe.py fewshot.py finetune.py

train rae-points rae-transformer-target-points/pretrain pretrain.py --method rae --target points
score rae-points probe.py fewshot.py finetune.py

# Point-DAE on DGCNN
train dgcnn dae-dgcnn/pretrain pretrain.py --method dae --encoder dgcnn
score dgcnn probe.py fewshot.py finetune.py

# Part segmentation, with the Transformers
for model in dae rae mae rae-points; do
    score $model segment.py
done

# Detection: Point-DAE on 3DETR, pre-trained on rooms
train detr dae-detr/pretrain pretrain.py --method dae --encoder detr
score detr detect.py

# Check the data, run what is left to do of the above, and write the report.
run_stages "$@"
