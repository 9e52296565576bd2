# The Rakuten France challenge's files as they are. Use with --data X_train_update.csv.
data:
  columns:
    id: productid
    title: designation
    image: images/**/image_{imageid}_product_{productid}.jpg
    category: prdtypecode
    labels_file: Y_train_CVw08PX.csv
