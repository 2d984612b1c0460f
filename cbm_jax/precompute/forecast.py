"""How long the pretrained models will take, said before any of them is loaded."""

import math
import time
from collections import Counter

from cbm_jax import progress
from cbm_jax.errors import counted
from cbm_jax.extras import needs_extra
from cbm_jax.precompute.specs import PRESETS

Forecast = Counter[str]
"""By the model's name, the pictures that it has yet to see."""

_GIGAFLOP_A_PICTURE = {
    PRESETS["light"].backbone: 12,
    PRESETS["light"].detector: 115,
    PRESETS["light"].vision_language: 36,
    PRESETS["paper"].backbone: 12,
    PRESETS["paper"].vision_language: 35,
}
_SHARE_OF_THE_PEAK = 0.7  # that a network reaches, where one large product is the peak
_LEAST_SECONDS_A_PICTURE = 0.004  # for decoding, which is what an accelerator waits for


def announce(forecast: Forecast, device: str | None) -> None:
    if not (pictures := +forecast):
        return
    work = "; ".join(f"{name} on {counted(count, 'picture')}" for name, count in pictures.items())
    known = {name: count for name, count in pictures.items() if name in _GIGAFLOP_A_PICTURE}
    if not known:
        progress.say(f"To be run: {work}")
        return
    rate = _SHARE_OF_THE_PEAK * _gigaflop_a_second(device)
    seconds = sum(
        count * max(_GIGAFLOP_A_PICTURE[name] / rate, _LEAST_SECONDS_A_PICTURE)
        for name, count in known.items()
    )
    others = " and ".join(name for name in pictures if name not in known)
    besides = f", besides {others}, whose speed shows when it starts" if others else ""
    progress.say(f"To be run: {work}. Expect about {math.ceil(seconds / 60):,} min{besides}.")


def _gigaflop_a_second(device: str | None) -> float:
    with needs_extra("precompute", "A pretrained model"):
        import torch

        from cbm_jax.precompute.loading import pick_device
    target = pick_device(device)
    side = 1536 if target.type == "cpu" else 4096
    matrix, times = torch.ones(side, side, device=target), []
    for _ in range(4):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2e-9 * side**3 / min(times)
