"""File formats and disk plumbing: image codecs, TIFF, tables and the cache folder."""
