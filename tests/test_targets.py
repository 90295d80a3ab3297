"""The names that a target may have."""

from types import SimpleNamespace

import pytest
import torch

import fp8kit
from fp8kit import devices
from tests.support import E4M3, E4M3FNUZ, random_operand


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("card", "architecture"),
    [
        ("mi300x", "gfx942"),
        ("AMD Instinct MI325X", "gfx942"),
        ("MI355X", "gfx950"),
        ("AMD Instinct MI250X/MI250", "gfx90a"),
        ("AMD Radeon RX 9070 XT", "gfx1201"),
        ("rx7900", "gfx1100"),
        ("H100", "sm90"),
        ("NVIDIA H100 80GB HBM3", "sm90"),
        ("NVIDIA A100-SXM4-80GB", "sm80"),
        ("a10", "sm86"),
        ("NVIDIA GeForce RTX 4090", "sm89"),
        ("NVIDIA RTX 6000 Ada Generation", "sm89"),
        ("NVIDIA RTX PRO 6000 Blackwell", "sm120"),
        ("b200", "sm100"),
        ("Tesla T4", "sm75"),
    ],
)
def test_a_card_is_its_architecture(card, architecture):
    dtype = E4M3FNUZ if architecture == "gfx942" else E4M3
    a = random_operand((64, 256), dtype=dtype)
    assert fp8kit.fp8_dtype(card) == dtype
    assert fp8kit.explain(a, a, target=card) == fp8kit.explain(a, a, target=architecture)


@pytest.mark.parametrize(
    "name",
    ["gfx924", "gfx9420", "gfx", "sm09", "sm_900", "90", "mi3000x", "h100 mi300x", "gpu", ""],
)
def test_an_unknown_name_raises(name):
    a, experts = random_operand((64, 256)), random_operand((2, 64, 256))
    for call in (
        lambda: fp8kit.fp8_dtype(name),
        lambda: fp8kit.explain(a, a, target=name),
        lambda: fp8kit.explain(a, experts, target=name),
    ):
        with pytest.raises(ValueError, match=f"target must be .*gfx942.*got '{name}'"):
            call()


def test_the_commands_look_names_up(run):
    code, _, errors = run("check", "--target", "gfx924")
    assert code != 0
    assert "gfx924" in errors
    assert devices.known_gpu("MI300X").name == "gfx942"


@pytest.mark.parametrize("hip", [None, "7.0"])
def test_a_real_device_that_is_not_listed_gets_a_cautious_plan(monkeypatch, hip):
    card = SimpleNamespace(
        name="Future GPU", major=15, minor=3, gcnArchName="gfx1500:xnack-", multi_processor_count=7
    )
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(devices, "_probe_once", devices._probe)
    name = card.gcnArchName if hip else "sm153"
    for target in ("cuda:0", name, card.name):
        row = devices.architecture_of(target)
        assert (row.name, row.gpu, row.fp8_units) == (name.partition(":")[0], True, False)
        assert fp8kit.fp8_dtype(target) == E4M3


@pytest.mark.parametrize("name", ["gfx942", "MI300X"])
def test_a_name_can_be_looked_up_in_a_compiled_function(name):
    def convert(x):
        return x.to(fp8kit.fp8_dtype(name))

    assert torch.compile(convert, fullgraph=True, backend="eager")(torch.ones(2)).dtype == E4M3FNUZ
