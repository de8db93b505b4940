import os
import sys
from pathlib import Path

import pytest

from fabric_kernel import Sandbox


@pytest.mark.skipif(
    os.geteuid() != 0 and os.environ.get("CI") != "true", reason="only root can log in another user"
)
def test_the_server_shares_no_account_folder_or_package_with_us(host, tmp_path):
    ours = [str(path) for path in (tmp_path, Path(__file__), Path(sys.executable), Path.home() / ".profile")]
    with Sandbox.create(host.words) as sandbox:
        seen = sandbox.run_code(
            "import importlib.util, os\n"
            f"print(os.getuid() in (0, {os.getuid()}), any(map(os.path.lexists, {ours})), "
            "importlib.util.find_spec('pytest'))"
        )
    assert seen.stdout.split() == ["False", "False", "None"]
