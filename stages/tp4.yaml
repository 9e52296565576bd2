# The PMTL paper's training protocol 4: a network for each parent, on the summed features of the networks on its path.
extends: [pmtl]

stages:
  level: {backbones: per-parent}
