# PMTL as published: an ImageNet ResNet-18 for each level, on the summed features of its frozen ancestors, two dense
# layers, and a loss among the true parent's children only. The paper names no optimiser, schedule or photo size, so
# those are the default recipe's.
outputs: [level]

stages:
  level:
    kind: level
    encoder: {name: resnet18.tv_in1k}
    ancestors: live
    head_units: 128
    head_activation: relu
    masking: multiply
    unmasked_weight: 0
    flat_share: 0
    dropout: 0
    label_smoothing: 0

profiles:
  cpu:
    stages:
      level:
        encoder: {size: 160}
        epochs: 8
