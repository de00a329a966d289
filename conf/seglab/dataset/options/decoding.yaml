# The options that every data set has. docs/images.md says what `auto` does.
channels: auto          # of the image: 1 grey, 3 RGB, 4 RGBA, or the bands of a TIFF
exact_channels: auto    # refuse images with other bands, rather than convert them
pixel_type: auto        # uint8, uint16, int16, float32 and so on; null takes 8 and 16 bits alike
pixel_range: auto       # the values that become black and white; null is the type's whole range
nodata: auto            # a value that means no data, beside those that files declare; null: none do
window_above: auto      # with more pixels, an epoch covers an image's area; auto is 4096 x 4096
exif_orientation: auto  # turn images upright; auto asks where a mask fits both ways
skip_unreadable: false  # pass over damaged files, and count them
max_pixels: 1000000000  # a larger image is refused before it is decoded
skip_copies: false      # leave copies of training images out of val and test
