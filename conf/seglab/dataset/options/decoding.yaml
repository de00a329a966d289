# The options that every data set has.
channels: 3             # of the picture: 1 grey, 3 RGB, 4 RGBA, or the bands of a TIFF
exif_orientation: true  # turn pictures upright, as viewers show them
skip_unreadable: false  # pass over damaged files, and count them
max_pixels: 1000000000  # a larger picture is refused before it is decoded
skip_copies: false      # leave copies of training pictures out of val and test
