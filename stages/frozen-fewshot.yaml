# Our best from 15 photos of each leaf: whitened prototypes on the default recipe's frozen image encoder.
extends: [default]
outputs: [fe-image]

stages:
  fe-image: {shots: 15}
