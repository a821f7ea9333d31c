"""The operator's terms, read from the environment as COREPAIR_BILLING_ and the setting's name."""

from decimal import Decimal
from typing import Literal

from pydantic import Field, field_validator

from corepair.control.billing.money import MONEY_DECIMAL_PLACES, BillingTerms
from corepair.control.billing.times import parse_zone
from corepair.control.settings import SettingsSection
from corepair.placement.validation import MAX_DECIMAL_PLACES, MAX_PRICE


class BillingSettings(SettingsSection):
    billing_currency: str = Field("USD", pattern="^[A-Z]{3}$")
    billing_currency_places: int = Field(2, ge=0, le=MONEY_DECIMAL_PLACES)
    billing_zone: str = "UTC"
    billing_also_billable: tuple[Literal["paused", "suspended", "stopped", "error"], ...] = ()
    billing_violated_credit: Decimal = Field(
        Decimal(1), ge=0, le=1, decimal_places=MONEY_DECIMAL_PLACES
    )
    billing_unobserved_credit: Decimal = Field(
        Decimal(0), ge=0, le=1, decimal_places=MONEY_DECIMAL_PLACES
    )
    billing_core_hour_cost: Decimal | None = Field(
        None, ge=0, le=MAX_PRICE, decimal_places=MAX_DECIMAL_PLACES
    )

    @field_validator("billing_zone")
    @classmethod
    def _validate_zone(cls, name: str) -> str:
        parse_zone(name)
        return name

    @property
    def terms(self) -> BillingTerms:
        return BillingTerms(
            currency=self.billing_currency,
            currency_places=self.billing_currency_places,
            billable_states=("running", *self.billing_also_billable),
            violated_credit=self.billing_violated_credit,
            unobserved_credit=self.billing_unobserved_credit,
            core_hour_cost=self.billing_core_hour_cost,
        )
