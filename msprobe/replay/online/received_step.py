"""One step of an online check, as it arrives: its records in memory, and its tensors in a scratch folder."""

import math
from pathlib import Path
from typing import Any

from numpy.lib.format import write_array_header_2_0

from msprobe.capture.online.wire import Header, Link, LinkError
from msprobe.core.dtypes import find_dtype
from msprobe.replay.recorded_calls import RecordedCall, pair_records, tensor_leaves

MAX_TENSOR_BYTES = 16 << 30
MAX_RECORDS = 2_000_000


class ReceivedStep:
    def __init__(self, opening: Header, folder: Path) -> None:
        self.number, self._folder = int(opening["number"]), folder
        self._environment = dict(opening["environment"])
        self._records: dict[str, Any] = {}

    def fill(self, link: Link) -> Header:
        """Receive the step's records and tensors, and return the first message that is not part of it."""
        while True:
            header, _ = link.receive()
            if header["kind"] == "tensor":
                self._receive_tensor(header, link)
            elif header["kind"] != "record":
                return header
            elif len(self._records) >= MAX_RECORDS:
                raise LinkError(f"{link.peer} sent more than {MAX_RECORDS:,} records in one step")
            else:
                for _, leaf in tensor_leaves(header["record"]):  # the sender has no say in which file is read
                    leaf["data_name"] = f"{int(leaf['sent_as'])}.npy" if "sent_as" in leaf else None
                self._records[str(header["name"])] = header["record"]

    def calls(self) -> list[RecordedCall]:
        return list(pair_records(self._records, self._folder, self._environment))

    def _receive_tensor(self, header: Header, link: Link) -> None:
        dtype, shape = find_dtype(str(header["dtype"])), tuple(map(int, header["shape"]))
        with (self._folder / f"{int(header['number'])}.npy").open("wb") as file:
            if dtype:
                write_array_header_2_0(file, {"descr": f"|V{dtype.size}", "fortran_order": False, "shape": shape})
            if not 0 <= (awaited := int(header["size"])) <= MAX_TENSOR_BYTES:
                count = math.prod(shape)
                raise LinkError(f"{link.peer} sent a tensor of {count:,} elements, which is beyond the limit")
            while awaited > 0:
                piece, payload = link.receive()
                if piece["kind"] != "bytes" or not 0 < len(payload) <= awaited:
                    raise LinkError(f"{link.peer} sent a damaged tensor")
                awaited -= file.write(payload)
