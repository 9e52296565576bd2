# Shrinks any recipe to seconds on a CPU: small random networks, no download, and a generated catalog if none is named.
data:
  generated: true

every:
  level: &photos
    encoder: {name: conv4, pretrained: false, weights: null, size: 16}
    <<: &short {epochs: 5, steps: null, batch_size: 16, optimizer: adamw, lr: 0.003, head_lr: 0.003, decay: cosine}
  image: *photos
  text:
    encoder: {name: textcnn, pretrained: false, weights: null, buckets: 2048}
    <<: *short
  head: {epochs: 1, fewest_steps: 40}
  fusion:
    <<: *short
    epochs: 10
    units: 32
