# The bundled sample of Fashion-MNIST, on a small network with random weights.
out: runs/demo

data:
  table: ../samples/fashion-mnist/train.parquet
  taxonomy: null
  columns: {id: id, title: null, description: null, text: [], image: image, category: category, group: null, split: null, separator: null}

every:
  level:
    encoder: {name: conv4, pretrained: false, weights: null, size: 28}
    augment: {min_area: 0.9, flip: true}
    epochs: 8
    lr: 0.003
    dropout: 0
    label_smoothing: 0.1
