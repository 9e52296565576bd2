# Shopping100k's layout is not public, so this takes a plain table, and tests on 40% of each leaf as the paper does.
data:
  test_share: 0.4

every:
  level: &photos
    augment: {flip: true}
  image: *photos
