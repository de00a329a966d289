"""The dataset formats that `dataset=` chooses from. Each format has one module or package."""
