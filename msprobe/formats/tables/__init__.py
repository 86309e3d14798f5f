"""Tables as CSV files and workbooks, also after a spreadsheet program has saved them again."""
