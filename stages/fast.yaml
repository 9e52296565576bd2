# Text only, in seconds, with no download.
outputs: [fe-ngram]

stages:
  fe-ngram:
    kind: ngram
