"""The numbers by which the two back ends name dtypes and layouts."""

from msprobe.formats.cann_codes import LAYOUTS

_VM = """BEGIN BOOL INT INT8 INT16 INT32 INT64 UINT UINT8 UINT16 UINT32 UINT64 FLOAT FLOAT16 FLOAT32 FLOAT64 END"""
_GE = """FLOAT FLOAT16 INT8 INT32 UINT8 - INT16 UINT16 UINT32 INT64 UINT64 DOUBLE BOOL STRING DUAL_SUB_INT8
    DUAL_SUB_UINT8 COMPLEX64 COMPLEX128 QINT8 QINT16 QINT32 QUINT8 QUINT16 RESOURCE STRING_REF DUAL UNDEFINED"""

# Later releases moved every code up by 3. Their float16 and float32 lie beyond the last real code of the early table.
VM_DTYPES = {
    release: {str(code): f"NUMBER_TYPE_{name}" for code, name in enumerate(_VM.split(), first)}
    for release, first in (("early", 26), ("late", 29))
}
ONLY_LATE = frozenset({"42", "43", "44", "45"})
GE_DTYPES = {str(code): f"DT_{name}" for code, name in enumerate(_GE.split()) if name != "-"}

_GE_SPELLINGS = {15: "FRACTAL_DECONV_SP_STRIDE8_TRANS", 38: "RESERVED", 39: "ALL"}
_GE_SPELLINGS |= {code: f"HASHTABLE_{LAYOUTS[code]}" for code in range(20, 25)}
GE_LAYOUTS = {str(code): f"FORMAT_{_GE_SPELLINGS.get(code, LAYOUTS[code]).upper()}" for code in range(40)}
