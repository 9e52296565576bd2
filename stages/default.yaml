# The most accurate model that we know how to build quickly: n-grams and frozen encoders, fused by their scores.
# It also holds a level chain, for `run level2`. Settings that are not named have the defaults in docs/configuration.md.
outputs: [fusion-dev]

stages:
  level:
    kind: level
    encoder: {name: resnet18.tv_in1k}
  fe-ngram:
    kind: ngram
  # Weaker alone, but they err in other places. A long tail gains most from them.
  fe-words: {kind: ngram, view: words}
  fe-parents: {kind: ngram, view: parents, rivals: 12}
  fe-centroids: {kind: ngram, view: centroids}
  fe-names: {kind: ngram, view: names}
  fe-text:
    kind: text
    encoder: {name: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2}
  fe-image:
    kind: image
    encoder: {name: google/siglip2-base-patch16-224, size: 224}
  fe-head:
    kind: head
    inputs: [fe-text, fe-image]
  fusion-train:
    kind: fusion
    inputs: [fe-ngram, fe-words, fe-parents, fe-centroids, fe-names, fe-text, fe-image, fe-head]
  fusion-dev:
    kind: choice
    inputs: [fusion-train]

profiles:
  cpu:
    stages:
      level:
        encoder: {size: 160}
        epochs: 8
  cpu-large:
    stages:
      # About seven times as quick as SigLIP 2. SigLIP on photos small enough to match that speed is worse.
      fe-image:
        encoder: {name: facebook/dinov2-small, size: 140}
