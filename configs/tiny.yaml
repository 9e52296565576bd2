# Shrinks any recipe to seconds on a CPU: small random networks, no download, and a generated catalog if none is named.
data:
  generated: true

every:
  level:
    encoder: {name: conv4, pretrained: false, weights: null, size: 16}
    epochs: 5
    batch_size: 16
    lr: 0.003
