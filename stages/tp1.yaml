# The PMTL paper's training protocol 1: a network for each level, which takes nothing from the levels above.
extends: [pmtl]

stages:
  level: {inherit: false}
