"""The formats that `dataset=` chooses from. Each has one module, and `formats` lists them."""
