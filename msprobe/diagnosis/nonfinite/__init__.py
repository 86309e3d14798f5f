"""Where NaN or infinity first appears.

`search_dump` searches a finished dump, whose tensors may have only a max and a min. `while_recording` decides for each
call as it ends, and has exact counts. The recorder imports it, so it must not import `msprobe.comparison`.
"""
