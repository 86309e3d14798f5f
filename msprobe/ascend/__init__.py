"""The operator dumps that an Ascend device writes: reading, converting, comparing and reporting them."""
