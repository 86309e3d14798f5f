"""The entries of the operator table. To add an operator, add one to the file of its kind."""
