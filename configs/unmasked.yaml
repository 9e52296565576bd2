# Trains the levels without logit masking. Decoding still follows the tree.
every:
  level: {masking: none}
