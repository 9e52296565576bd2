# On top of the cbb-fe recipe: small encoders, with rates and lengths that suit them. The fusion keeps the paper's settings.
stages:
  fe-textcnn:
    kind: text
    encoder: {name: textcnn, pretrained: false, buckets: 16384}
    fine_tune: true
    epochs: 12
    lr: 0.002
    head_lr: 0.002
    dropout: 0.5
  fe-text:
    encoder: {name: sentence-transformers/all-MiniLM-L6-v2, max_tokens: 48}
    epochs: 8
    lr: 0.0002
    head_lr: 0.005
    warmup: 0.1
    decay: cosine
  fe-image:
    encoder: {name: resnet18.tv_in1k, size: 128}
    steps: null
    epochs: 6
    batch_size: 32
    optimizer: adamw
    lr: 0.0002
    head_lr: 0.003
    decay: cosine
    mixup: 0
    augment: {min_area: 0.6, flip: false}
  fusion-train:
    methods: [highway, lmf, scores]
