"""Withdrawing a pilot whose provider is no longer installed."""

import asyncio

import pytest

from refab_common.contracts.pools import Pool
from refab_common.settings import RuntimeSettings
from refab_provisioner.app import Provisioner, SiteSettings
from refab_provisioner.domain import records
from refab_provisioner.domain.core import ProvisionerCore


@pytest.mark.parametrize(("regardless", "result"), [(True, records.PilotWithdrawn), (False, records.SiteFailed)])
def test_only_a_forced_removal_forgets_a_pilot_whose_provider_is_no_longer_installed(tmp_path, regardless, result):
    order, told = records.WithdrawPilot(Pool(name="p", provider="gone", workers=1), "p-abcdef-1", regardless), []

    async def withdraw():
        core = ProvisionerCore(records.ProvisionerSettings())
        service = Provisioner(core, RuntimeSettings(data_dir=tmp_path), SiteSettings())
        service.notify = told.append
        service._withdrawing.add(order.pilot)
        await service._withdraw(order)

    asyncio.run(withdraw())

    assert [type(notice) for notice in told] == [result]
    assert "there is no provider 'gone'" in str(told[0])
