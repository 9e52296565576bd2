# PMTL's few-shot form: a prototypical Conv-4 for each level, from 15 photos of each leaf.
extends: [pmtl, few-shot]
