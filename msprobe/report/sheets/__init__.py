"""A judged table as rows of cells, and those as a workbook, a CSV file or a DataFrame."""
