# A level chain that also learns an unmasked term, so that a lower level can mend a wrong parent.
# Settings that are not named here have the defaults in docs/configuration.md.
outputs: [level]

stages:
  level:
    kind: level
    encoder: {name: resnet18.tv_in1k}

profiles:
  cpu:
    stages:
      level:
        encoder: {size: 160}
        epochs: 8
