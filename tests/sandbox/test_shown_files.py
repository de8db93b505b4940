"""A browser asks for a file as soon as output points to it, so the file must be home first."""

from fabric_kernel.config.target import Target
from fabric_kernel.sandbox import startup
from fabric_kernel.sandbox.lifetime.ending import Reason
from fabric_kernel.sandbox.messages import Message, execute_request
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.sandbox.shown_files import points_to_a_file
from fabric_kernel.testing.kernels import OFF_THE_INDEX
from tests.support import steps
from tests.support.lifecycle import in_home


def test_only_an_address_without_a_scheme_counts():
    def counts(text):
        return points_to_a_file(Message.new("iopub", "display_data", {"data": {"text/html": text}}))

    assert all(map(counts, ['<iframe src="map.html">', "<a href='./out/a.csv'>", "![loss](plots/1.png)"]))
    assert not any(
        map(counts, ['<img src="data:image/png;">', '<a href="#top">', '<a href="https://a.example">'])
    )


async def test_output_waits_for_its_file_and_keeps_its_order(folder, tmp_path, monkeypatch):
    for name, value in OFF_THE_INDEX.items():
        monkeypatch.setenv(name, value)
    target, seen = Target("command", exec=in_home(tmp_path / "machine")), []
    sandbox = await startup.create(HostSession(folder, steps.Listener()), target)
    code = (
        "from IPython.display import IFrame, display\n"
        "with open('map.html', 'w') as file: file.write('north')\n"
        "display(IFrame('map.html', 4, 3)); print('after')"
    )
    try:
        await sandbox.run_cell(
            execute_request(code), lambda message: seen.append((message.kind, (folder / "map.html").exists()))
        )
    finally:
        await sandbox.end(Reason.STOP)
    assert seen[-2:] == [("display_data", True), ("stream", True)]
