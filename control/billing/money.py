"""Money, as whole millionths of the currency's unit."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction

import numpy as np

from corepair.control.billing.intervals import AmountArray, IntArray
from corepair.control.billing.times import HOUR_MS

MONEY_DECIMAL_PLACES = 6
_MILLIONTH = Decimal(10) ** -MONEY_DECIMAL_PLACES
_DECIMAL_CONTEXT = Context(prec=60, rounding=ROUND_HALF_UP)


@dataclass(frozen=True, slots=True)
class BillingTerms:
    """The billing settings other than tier prices. Closing a period freezes them."""

    currency: str = "USD"
    currency_places: int = 2
    billable_states: tuple[str, ...] = ("running",)
    violated_credit: Decimal = Decimal(1)
    """The share of the charge for violated time that is credited."""
    unobserved_credit: Decimal = Decimal(0)
    core_hour_cost: Decimal | None = None
    """What one physical core costs the operator for an hour."""


class Meters:
    """One meter per usage segment, which accrues `share` of the price for each vCPU.

    A reading is the amount accrued since the Unix epoch, floored to a millionth. An amount is the
    difference of two readings, so amounts are additive across periods, migrations and samples.
    """

    def __init__(
        self,
        prices: Sequence[Decimal | None],
        price: IntArray,
        vcpus: IntArray,
        share: Decimal | int = 1,
    ) -> None:
        rates = [
            Fraction(unit_price or 0) * Fraction(share) * 10**MONEY_DECIMAL_PLACES / HOUR_MS
            for unit_price in prices
        ]
        self._numerator = np.array([rate.numerator for rate in rates], object)[price] * vcpus
        self._denominator = np.array([rate.denominator for rate in rates], object)[price]

    def compute_amounts(self, segment: IntArray, start: IntArray, end: IntArray) -> AmountArray:
        numerator, denominator = self._numerator[segment], self._denominator[segment]
        amounts: AmountArray = numerator * end // denominator - numerator * start // denominator
        return amounts


def millionths_to_decimal(millionths: int) -> Decimal:
    return _DECIMAL_CONTEXT.multiply(millionths, _MILLIONTH)


def round_amount(millionths: int, places: int) -> Decimal:
    """Round half away from zero."""
    return _DECIMAL_CONTEXT.quantize(millionths_to_decimal(millionths), Decimal(10) ** -places)
