# The groups that the data module is built from. Another Hydra app lists this file as `seglab/data`.
defaults:
  - _self_
  - transforms: ${seglab.by_task:scale_crop,resized_crop}
  - tiling: auto
  - hardware: auto
  - cache: auto
  - loss: cross_entropy
  # The dataset is last: Hydra expands this list from the end, and other groups depend on its task.
  - dataset: demo

seed: 0  # seeds the sample order, the augmentation and the initial weights
batch_size: ${.dataset.suggested.batch_size}  # images in a batch, summed over all devices

dataset:
  task: segmentation
  # A dataset's defaults for keys of other groups. With auto=true, `seglab train` chooses the size,
  # the batch size and the steps from the data instead.
  suggested:
    auto: true
    size: [512, 512]
    batch_size: 8
    steps: 2000
    pretrained: true

loader:
  # These keys set the order of the training samples. Evaluation reads each sample once, in order.
  shuffle: true
  shuffle_seed: null                # null: the value of `seed`
  drop_last: true                   # drop an epoch's short last batch
  drop_remainder: null              # MindSpore's name for drop_last
  balance_classes: null  # true: draw the samples of rare classes more often
  echo: null                        # 6: in the first pass, one sample in 6 is new and the others are repeats
  sampler: null                     # a list of indices or a sampler's _target_; replaces shuffling and sharding
  duplicate_act_worker_data: false  # every rank reads all the samples, in place of its shard
  use_fast_dataloader: false        # train_dataloader() reads ahead into the next epoch

  target_transform: null            # the _target_ of a callable; replaces the labels' cast to int32

  use_worker_cache: false           # read from a copy of the dataset on each machine's own disk
  worker_cache_root: null           # null: a folder under $TMPDIR
  worker_cache_limit: 0.8           # refuse a copy that would leave its disk fuller than this
  force_worker_cache: false         # copy again even if the copy is up to date
