"""A local sandbox is started with the kernel, before any cell asks for it."""

from fabric_kernel.cli.kernelspecs import spec_for
from fabric_kernel.testing.kernels import assert_nothing_is_left
from tests.support.needs import need_program
from tests.support.notebook import Notebook


def test_a_launch_that_fails_half_way_leaves_nothing_and_is_tried_again(folder):
    need_program("bwrap")
    (folder / "data").mkdir()
    (folder / ".fabric").write_text("provider: bubblewrap\nmount: ./data:/fabric/data\n")
    with Notebook(folder) as notebook:
        assert "/fabric/data" in notebook.error("1")
        assert_nothing_is_left()
        (folder / ".fabric").write_text("provider: bubblewrap\n")
        assert notebook.value("1") == "1"


def test_debugpy_waits_to_be_needed_and_breakpoint_does_what_it_does_in_ipykernel(folder):
    for stock in (True, False):
        with Notebook(folder, "subprocess", stock=stock) as notebook:
            assert notebook.value("breakpoint(); 1") == "1"
            assert stock or notebook.value("'debugpy' in __import__('sys').modules") == "False"


def test_variables_are_saved_while_a_page_is_still_loading_the_debugger(folder):
    with Notebook(folder, "subprocess") as notebook:
        notebook.run("import sys; x = 1; sys.modules['pydevd'] = type(sys)('pydevd')")
        assert "x" in notebook.fabric("snapshot")["carried"]


def test_a_server_that_requires_encryption_gets_it(folder):
    notebook = Notebook(folder, "command")
    notebook.manager.kernel_spec.metadata = spec_for(None, "python")["metadata"]
    notebook.manager.transport_encryption = "required"
    with notebook:
        assert notebook.client.curve_publickey and notebook.fabric("providers")["providers"]
