"""Listings as cuobjdump prints them, with and without a race for a product's operand."""

import pytest

from fp8kit.check.assembly import nvidia_instructions
from fp8kit.check.wgmma_races import racing_writes

FIRST = "HGMMA.64x128x16.F32.BF16 R24, R8, gdesc[UR20], R24, gsb0"
SECOND = "HGMMA.64x128x16.F32.BF16 R24, R12, gdesc[UR20], R24, gsb0"
UNCOMMITTED = "QGMMA.64x128x32.F32.E4M3.E4M3 R24, R8, gdesc[UR20], R24"
FROM_SHARED = "HGMMA.64x128x16.F32.BF16 R24, gdesc[UR20], R24, gsb0"
WAIT_ALL, WAIT_BUT_ONE = (f"WARPGROUP.DEPBAR.LE gsb0, {left:#x}" for left in (0, 1))
AGAIN = "@P0 BRA 0x0"


@pytest.mark.parametrize(
    ("lines", "count"),
    [
        ([FIRST, "MOV R11, R2", WAIT_ALL], 1),
        ([FIRST, "MOV R12, R8", "MOV R7, R8", WAIT_ALL], 0),
        ([FIRST, WAIT_ALL, "MOV R11, R2"], 0),
        ([FROM_SHARED, "MOV R8, R2", WAIT_ALL], 0),
        ([FIRST, "STS.128 [R8], R8", WAIT_ALL], 0),
        ([FIRST, "LDS.64 R7, [R2]", "LDSM.16.M88.4 R5, [R2]", "LDS.128 R4, [R2]", WAIT_ALL], 2),
        ([FIRST, "SHFL.BFLY PT, R9, R2, 0x1, 0x1f", WAIT_ALL], 1),
        ([UNCOMMITTED, WAIT_ALL, "MOV R8, R2"], 1),
        ([UNCOMMITTED, SECOND, WAIT_ALL, "MOV R8, R2"], 0),
        # A loop is safe if each operand is written only after the wait for its own product.
        (["MOV R8, R2", FIRST, WAIT_BUT_ONE, "MOV R12, R2", SECOND, WAIT_BUT_ONE, AGAIN], 0),
        (["MOV R8, R2", "MOV R12, R2", FIRST, WAIT_BUT_ONE, SECOND, WAIT_BUT_ONE, AGAIN], 1),
        (["MOV R8, R2", FIRST, AGAIN, WAIT_ALL], 1),
        # One path passes over the wait, and none reaches the last two writes.
        ([FIRST, "@!P1 BRA 0x30", WAIT_ALL, "MOV R8, R2"], 1),
        ([FIRST, "BRA 0x30", "MOV R8, R2", "EXIT", "MOV R8, R2"], 0),
    ],
)
def test_a_write_races_until_its_product_is_waited_for(lines, count):
    text = "\n".join(f"  /*{16 * index:04x}*/   {line} ;" for index, line in enumerate(lines))
    assert racing_writes(nvidia_instructions(text)) == count
