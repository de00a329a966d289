# Needs the `cerebras` extra: see docs/cerebras.md.
_target_: seglab.parts.CerebrasHardware
mode: null                # simulate, validate or cluster; null: cluster if mgmt_address is given
half_dtype: bfloat16      # or float16, cbfloat16: the type that the systems compute in
mixed_precision: null     # true: images are sent in half_dtype, and a simulation uses bfloat16
num_workers: null         # loader processes of each input worker; null: by this machine's cores
prefetch_factor: 2        # batches that each loader process prepares ahead
persistent_workers: true

# The runtime's ClusterConfig; add its other fields with +. null keeps the runtime's default.
cluster:
  mgmt_address: null      # NAME:PORT
  mgmt_namespace: null
  credentials_path: null
  num_csx: 1              # the number of systems; batch_size is the total over them
  num_workers_per_csx: 1  # input workers for each system
  mount_dirs: []          # folders that the input workers need: the data, and seglab if it is an editable install
  python_paths: []
  job_time_sec: null
