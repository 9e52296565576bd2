# Our best from 15 photos of each leaf: whitened prototypes on the default recipe's frozen image encoder.
extends: [default]
outputs: [fe-image]

stages:
  fe-image: {shots: 15, shrinkage: 1}  # so few rows say little of the spread within a leaf

profiles:
  cpu-large:
    stages:
      fe-image:
        encoder: {size: 224}
