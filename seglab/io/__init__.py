"""Low-level file handling: image codecs, TIFF, CSV tables and the disk cache."""
