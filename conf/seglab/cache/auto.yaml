# Decode each image once, and share the result between epochs, workers and runs.
enabled: true
dir: null    # null: $SEGLAB_CACHE_DIR, else the user's cache folder
max_gb: 50   # the limit for all datasets together; images that do not fit are read from their files
