# A W&B sweep over level3. It takes the catalog from pmtl.yaml, and level1 and level2 from runs/default:
#   pmtl-stage init catalog.csv && pmtl-stage run level2
#   wandb sweep sweeps/level3.yaml
program: pmtl-stage
method: bayes
metric: {name: level3/held-out/leaf_accuracy, goal: maximize}
parameters:
  stages.level3.lr: {distribution: log_uniform_values, min: 0.00003, max: 0.001}
  stages.level3.label_smoothing: {values: [0, 0.1, 0.2]}
  stages.level3.augment.flip: {values: [true, false]}
command: ["${env}", "${program}", run, level3, --from, runs/default, --wandb, "${args}"]
