# All of Fashion-MNIST. Use with --data FOLDER, which holds its four idx files.
data:
  layout: fashion-mnist

every:
  level: &photos
    encoder: {size: 64}
    augment: {min_area: 0.85, flip: true}
    fit_on: [train, fusion-train]
    batch_size: 128
    lr: 0.001
  image: *photos
