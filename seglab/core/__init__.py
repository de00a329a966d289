"""What every other package uses: samples, errors, the file writer and the console."""
