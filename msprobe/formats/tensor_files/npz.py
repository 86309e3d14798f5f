"""NumPy's `.npz` files: a zip of `.npy` files, compressed or not."""

import zipfile
from dataclasses import replace

from msprobe.core.dtypes import Dtype
from msprobe.core.errors import TensorFileError
from msprobe.formats.stored import Members, NotLoaded
from msprobe.formats.tensor_files.npy import MAX_HEADER_BYTES, NotNumeric, parse_npy
from msprobe.formats.tensor_files.zip_members import member_span


def list_npz(path: str, declared: Dtype | None = None) -> Members:
    members: Members = {}
    with open(path, "rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            for member in archive.infolist():
                key = member.filename.removesuffix(".npy")
                if key in members:
                    raise ValueError(f"it holds {key} twice")
                with archive.open(member) as stream:
                    head = stream.read(MAX_HEADER_BYTES)
                start, end = member_span(file, member)
                try:
                    if member.compress_type == zipfile.ZIP_STORED:
                        members[key] = parse_npy(path, head, start, end, declared)
                    else:
                        members[key] = replace(
                            parse_npy(path, head, 0, member.file_size, declared), compressed=(member, start)
                        )
                except NotNumeric as error:
                    members[key] = NotLoaded(error.cause)
        except TensorFileError as error:
            raise TensorFileError(f"in its member {key:.200}, {error.cause}", error.remedy) from None
        except Exception as error:  # a damaged zip can raise nearly anything
            raise TensorFileError(f"it is cut short, damaged, or not a .npz file ({error!s:.200})") from None
    return members
