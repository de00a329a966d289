# Any nn.Module, or a function that makes one: model=custom model._target_=my_package.MyNet +model.width=32
# seglab fills in the arguments `in_channels` and `num_classes`, if it has them.
_target_: ???
freeze: null  # encoder, or the name of a submodule: freeze it, and train only the rest
