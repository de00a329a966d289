# Everything that the data module is built from. Another Hydra app lists this as `seglab/data`.
defaults:
  - _self_
  - transforms: ${seglab.by_task:scale_crop,resized_crop}
  - tiling: auto
  - hardware: auto
  - cache: auto
  - loss: cross_entropy
  # Last, because Hydra expands this list from the end, and the others ask for the data set's task.
  - dataset: demo

seed: 0  # of the order, the augmentation and the first weights
batch_size: ${.dataset.suggested.batch_size}  # over all devices

dataset:
  task: segmentation
  # Defaults for other groups. `seglab train` chooses each `seglab.auto` value from the data;
  # what follows the colon holds with auto=false, and in another app.
  suggested:
    auto: true
    size: [512,512]
    batch_size: 8
    steps: 2000
    pretrained: true

loader:
  # These order the training samples. Evaluation reads each sample once, in order.
  shuffle: true
  shuffle_seed: null                # null: `seed`
  drop_last: true                   # drop an epoch's short last batch
  drop_remainder: null              # MindSpore's name for drop_last
  balance_classes: null  # true: draw the samples of rare classes more often
  sampler: null                     # indices, or the _target_ of a sampler; replaces order and sharding
  duplicate_act_worker_data: false  # every rank passes over all the samples
  use_fast_dataloader: false        # train_dataloader() reads ahead into the next epoch

  target_transform: null            # the _target_ of a callable; replaces the labels' cast to int32

  use_worker_cache: false           # read from a copy of the data set on each machine's own disk
  worker_cache_root: null           # null: a folder under $TMPDIR
  worker_cache_limit: 0.8           # refuse a copy that would leave its disk fuller than this
  force_worker_cache: false         # copy again even if the copy is up to date
