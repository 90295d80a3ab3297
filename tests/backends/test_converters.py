"""An AMD card's own conversions are used only if they pass a trial. The CPU model runs the real
ones; here a made-up card answers in their place."""

import pytest
import torch

from fp8kit.backends.portable.parts import codec, converters
from fp8kit.check.oracles import oracle
from fp8kit.devices import known_gpu

CPU, CARD = torch.device("cpu"), torch.device("cuda", 7)


def nearest_codes(floats, dtype):
    values = oracle.nearest_values(floats, dtype).float()
    nan = 0x80 if "fnuz" in str(dtype) else 0x7F
    return values.to(dtype).view(torch.uint8).masked_fill(floats.isnan(), nan)


FAULTS = {
    "ties go up": lambda floats: floats * (1 + 2.0**-23),
    "subnormals are flushed": lambda floats: floats.masked_fill(floats.abs() < 2.0**-15, 0),
    "overflow is NaN": lambda floats: floats.masked_fill(floats.abs() > 1e6, torch.nan),
}


@pytest.fixture
def card(monkeypatch):
    def install(name, before_encoding=lambda floats: floats, after_decoding=lambda values: values):
        def convert(floats, codes, encoded, decoded, fmt, _):
            encoded.copy_(nearest_codes(before_encoding(floats), fmt.dtype))
            decoded.copy_(after_decoding(oracle.values(codes.view(fmt.dtype)).repeat(2)))

        monkeypatch.setattr(converters, "architecture_of", lambda _: known_gpu(name))
        monkeypatch.setattr(converters, "launcher", lambda *_: convert)
        monkeypatch.setattr(converters, "INTERPRETED", False)
        monkeypatch.setattr(converters, "_faults", {})
        converters._faults[CARD] = converters.conversion_fault(CPU)
        return converters._faults[CARD], converters.converter_of(CARD)

    return install


@pytest.mark.parametrize(
    ("name", "own"),
    [("gfx942", codec.AMD_FNUZ), ("gfx950", codec.AMD_OCP), ("gfx1100", codec.INTEGERS)],
)
def test_right_conversions_are_used(card, name, own):
    assert card(name) == ("", own.value)


@pytest.mark.parametrize("name", ["gfx942", "gfx1201"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_rounding_keeps_the_integers(card, name, fault):
    message, converter = card(name, FAULTS[fault])
    assert "round otherwise" in message
    assert converter == codec.INTEGERS.value


def test_a_misread_nan_keeps_the_integers(card):
    message, converter = card("gfx942", after_decoding=torch.nan_to_num)
    assert "misread e4m3fnuz" in message
    assert converter == codec.INTEGERS.value
