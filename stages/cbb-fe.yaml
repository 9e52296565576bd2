# CBB-FE as published. It needs many GPUs: BiT's batch is 512 photos of 480 px, through a ResNet-152x4.
# The paper names no batch size for the text or the fusion, and no size for the LMF, so those are this project's.
outputs: [fusion-dev]

data:
  columns: {description: null}  # titles only

every:
  text: &plain {weight_decay: 0, label_smoothing: 0, dropout: 0}
  image: *plain
  fusion: *plain

stages:
  fe-text:
    kind: text
    encoder: {name: almanach/camembert-large, max_tokens: 128}
    fine_tune: true
    epochs: 20
    lr: 3e-5
    head_lr: 3e-5
    warmup: 0
    decay: none
  fe-image:
    kind: image
    encoder: {name: resnetv2_152x4_bit.goog_in21k, size: 480}
    fine_tune: true
    # BiT's schedule for 20,000 to 500,000 rows. A crop of 480 from 512 keeps 88% of the area.
    steps: 10000
    batch_size: 512
    optimizer: sgd
    lr: 0.003
    head_lr: 0.003
    warmup: 0.05
    decay: steps
    mixup: 0.1
    augment: {min_area: 0.88, flip: true}
  fusion-train:
    kind: fusion
    inputs: [fe-text, fe-image]
    fit_on: [fusion-train]
    methods: [highway, lmf]
    seeds: 4
    epochs: 20
    optimizer: adagrad
    lr: 0.01
    head_lr: 0.01
    warmup: 0
    decay: none
  fusion-dev:
    kind: choice
    inputs: [fusion-train]
    metric: macro_f1
