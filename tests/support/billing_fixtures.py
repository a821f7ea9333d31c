import pytest


@pytest.fixture
def empty_billing_driver(service, api):
    from support.billing_driver import BillingDriver

    return BillingDriver(service, api)


@pytest.fixture
def billing_driver(empty_billing_driver):
    """Two hosts, and a price on each built-in tier."""
    return empty_billing_driver.load_hosts_and_tiers()
