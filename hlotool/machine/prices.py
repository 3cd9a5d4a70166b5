"""What a user pays for a chip, in place of its list price."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from hlotool.hlo.errors import HloError
from hlotool.machine.chip import Chip, load_chip
from hlotool.machine.options import Option

PRICE_OPTION = Option(
    "CHIP=DOLLARS",
    "Your price for a chip-hour, in place of the list price: v6e=1.89.",
    float,
    is_mapping=True,
)


def read_prices(prices: Mapping[str, float], chips: Iterable[Chip]) -> dict[str, float]:
    """Dollars a chip-hour by `Chip.name`. They may be given for one of `chips`, or by any name of a chip."""
    names = {chip.name for chip in chips}
    for name, price in prices.items():
        if not isinstance(price, int | float) or not 0 <= price < math.inf:
            raise HloError(f"the price of {name} must be dollars a chip-hour, from 0 up, not {price!r}")
    return {name if name in names else load_chip(name).name: price for name, price in prices.items()}
