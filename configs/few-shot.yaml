# The PMTL paper's few-shot setting, for pmtl, tp1 to tp4 and flat: Conv-4, and 15 photos of each leaf.
# The paper names no optimiser or length, so those are this project's.
every:
  level: &few
    encoder: {name: conv4-flat, pretrained: false, weights: null, size: null}
    shots: 15
    epochs: 20
    lr: 0.001
  image: *few
