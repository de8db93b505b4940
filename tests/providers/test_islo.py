"""islo passes the whole contract for the transport of one-shot commands."""

import base64
import random
import re

from fabric_kernel.testing import ProviderContract
from tests.support.sdk_contract import FileCallsContract, SdkContract, through_cat
from tests.support.short_contract import PausingContract, ServiceContract, borrowed
from tests.support.standins.islo import IsloStandIn


class TestIslo(
    ServiceContract,
    PausingContract,
    borrowed(SdkContract, "test_a_quota_is_named", "test_an_unknown_image_is_named_and_leaves_nothing"),
    borrowed(FileCallsContract, "test_an_endless_file_is_not_read_to_its_end"),
    ProviderContract,
):
    name, stand_in, key_name = "islo", IsloStandIn, "ISLO_API_KEY"

    async def test_options_reach_the_service(self, create_with):
        wanted = (await create_with(image="mine:1", cpus=2, memory=1 << 30, network=False)).request
        sizes = (wanted["image"], wanted["vcpus"], wanted["memory_mb"], wanted["internet_enabled"])
        assert sizes == ("mine:1", 2, 1024, False)

    async def test_bulk_data_goes_as_files_and_no_command_shows_what_it_carries(
        self, service, provider, machine
    ):
        await through_cat(
            provider, machine, b"a private result", bulk := random.Random(0).randbytes(2_000_000)
        )
        assert service.file_bytes["up"] > 0.8 * len(bulk) and service.file_bytes["down"] > 0.5 * len(bulk)
        (sandbox,) = service.live
        log = "\n".join(sandbox.commands).encode() + b"".join(job.printed for job in sandbox.jobs.values())
        decoded = b"".join(base64.b64decode(line + b"==") for line in re.findall(rb"~(\S{16,})\n", log))
        assert decoded and b"private result" not in log + decoded

    async def test_a_lease_that_it_cannot_give_is_told(self, service, provider, machine):
        provider.host.reporter.notice = (told := []).append
        await provider.renew(machine, 300)
        assert not told
        await provider.renew(machine, 3600)
        assert "pauses a sandbox once nobody has been attached to it for 5 min" in told[0]
