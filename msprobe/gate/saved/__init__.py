"""`msprobe gate`: finding, reading and checking result tables that were saved earlier."""
