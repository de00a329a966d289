"""The interface that every dataset format implements, and the decoding of its samples."""
