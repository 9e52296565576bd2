# The same small backbone and training for every protocol.
every:
  level: &photos
    encoder: {name: conv4-flat, pretrained: false, size: 28}
    augment: {min_area: 0.85, flip: true}
    batch_size: 64
    lr: 0.001
    head_lr: 0.001
  image: *photos
