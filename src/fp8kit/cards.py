"""The names of cards, and the architecture of each."""

from __future__ import annotations

_CARDS = {
    "sm70": "v100, v100s",
    "sm75": "t4, rtx 2060, rtx 2070, rtx 2080",
    "sm80": "a30, a100, a800",
    "sm86": "a2, a10, a10g, a16, a40, rtx a2000, rtx a4000, rtx a4500, rtx a5000, rtx a5500, "
    "rtx a6000, rtx 3050, rtx 3060, rtx 3070, rtx 3080, rtx 3090",
    "sm89": "l4, l20, l40, l40s, rtx 2000 ada, rtx 4000 ada, rtx 4500 ada, rtx 5000 ada, "
    "rtx 6000 ada, rtx 4050, rtx 4060, rtx 4070, rtx 4080, rtx 4090",
    "sm90": "h20, h100, h200, h800, gh200",
    "sm100": "b100, b200, gb200",
    "sm103": "b300, gb300",
    "sm120": "rtx 5050, rtx 5060, rtx 5070, rtx 5080, rtx 5090, rtx pro 4000, rtx pro 4500, "
    "rtx pro 5000, rtx pro 6000",
    "sm121": "gb10, dgx spark",
    "gfx906": "mi50, mi60",
    "gfx908": "mi100",
    "gfx90a": "mi200, mi210, mi250, mi250x",
    "gfx942": "mi300, mi300a, mi300x, mi308x, mi325, mi325x, gfx94x",
    "gfx950": "mi350, mi350x, mi355, mi355x",
    "gfx1030": "rx 6800, rx 6900, rx 6950, w6800",
    "gfx1100": "rx 7900, w7800, w7900",
    "gfx1101": "rx 7700, rx 7800, w7700",
    "gfx1102": "rx 7600",
    "gfx1103": "radeon 760m, radeon 780m",
    "gfx1150": "radeon 880m, radeon 890m",
    "gfx1151": "radeon 8050s, radeon 8060s",
    "gfx1200": "rx 9060",
    "gfx1201": "rx 9070, r9700",
}
_ARCHITECTURE_OF = {
    card.replace(" ", ""): architecture
    for architecture, cards in _CARDS.items()
    for card in cards.split(", ")
}
_MOST_WORDS = 3


def architecture_of_card(name: str) -> str | None:
    """For a name such as "mi300x" or "NVIDIA A100-SXM4-80GB", if it names one known card."""
    words = name.lower().replace("-", " ").replace("_", " ").replace("/", " ").split()
    phrases = [
        "".join(words[first : first + count])
        for first in range(len(words))
        for count in range(1, _MOST_WORDS + 1)
    ]
    found = {_ARCHITECTURE_OF[phrase] for phrase in phrases if phrase in _ARCHITECTURE_OF}
    return found.pop() if len(found) == 1 else None
