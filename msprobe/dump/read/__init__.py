"""Finding dumps on disk, and reading each kind into a `Dump`."""
