_target_: seglab.parts.Hardware
accelerator: auto         # a CUDA GPU or Apple's if there is one, else the CPU
devices: 1                # training processes on each machine
nodes: 1                  # machines; start them with torchrun or SLURM
num_workers: null         # loader processes for each device; null follows the cores available
prefetch_factor: 2        # batches that each worker prepares ahead
persistent_workers: true
mixed_precision: null     # null: on for CUDA; true: also on the CPU, and images leave in 16 bits
pin_memory: null          # null: on for CUDA
compile: false            # torch.compile the model for training
sync_batchnorm: true      # on several GPUs, take batch norm's statistics over all; false is quicker
