# The baseline without a hierarchy: `pmtl`'s backbone and training, under one head over the leaves.
outputs: [fe-image]

stages:
  fe-image:
    kind: image
    encoder: {name: resnet18.tv_in1k}
    fine_tune: true
    dropout: 0
    label_smoothing: 0

profiles:
  cpu:
    stages:
      fe-image:
        encoder: {size: 160}
        epochs: 8
