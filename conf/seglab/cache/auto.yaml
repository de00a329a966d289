# Decode each image once, and share the result between epochs, workers and runs.
enabled: true
dir: null    # null: $SEGLAB_CACHE_DIR, else the user's cache folder
max_gb: 50   # over all data sets; what does not fit is read from the files
