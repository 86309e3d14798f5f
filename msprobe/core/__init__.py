"""What every package may use: errors, dtypes, text helpers, file access, tensor statistics and worker pools."""
