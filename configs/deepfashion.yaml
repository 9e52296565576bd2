# DeepFashion In-Shop Clothes Retrieval. Use with --data FOLDER, which holds Eval/ and the unpacked img/.
data:
  layout: deepfashion

every:
  level: &photos
    augment: {flip: true}
  image: *photos
