"""Which images train and which are scored, decided and remembered by their content."""
