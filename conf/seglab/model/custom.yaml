# Your own nn.Module: model=custom model._target_=my_package.MyNet +model.width=32
# seglab fills in the arguments `in_channels` and `num_classes`, if it has them.
_target_: ???
