"""List files and tables, as editors and spreadsheets save them."""
