# The PMTL paper's training protocol 3: one backbone under a head for each level, all trained together.
extends: [pmtl]

stages:
  level: {backbones: shared}
