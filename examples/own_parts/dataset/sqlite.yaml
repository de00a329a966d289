_target_: my_parts.SqliteScenes
root: null
classes: [sky, ground]

suggested:
  size: [64, 64]
  batch_size: 4
  steps: 60
