# The PMTL paper's training protocol 2: a network for each parent, which takes nothing from the levels above.
extends: [pmtl]

stages:
  level: {backbones: per-parent, inherit: false}
