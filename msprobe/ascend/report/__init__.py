"""The result files of a comparison of operator dumps, as `msaccucmp.py compare` lays them out."""
