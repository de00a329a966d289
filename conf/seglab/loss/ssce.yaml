# Cerebras Model Zoo's name for cross-entropy.
defaults: [cross_entropy, _self_]
