"""Read classification datasets, whose labels come from folder names or from CSV or text files."""
