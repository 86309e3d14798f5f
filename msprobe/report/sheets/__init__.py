"""A judged table as a workbook, a CSV file or a DataFrame. `columns.py` says how to add a column."""
