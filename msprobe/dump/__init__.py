"""Dumps as typed records: `Dump` > `Call` > `Value`."""
