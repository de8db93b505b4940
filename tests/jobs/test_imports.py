"""What a job will import is installed while the host is still there."""

from fabric_kernel.common.requests import job as job_requests
from tests.support.environments import Environments


async def test_imports_of_the_cell_its_inputs_and_the_project_are_installed_ahead(tmp_path, monkeypatch):
    environments, names = Environments(tmp_path, monkeypatch), ("in_cell", "in_method", "in_module", "unused")
    try:
        wheels = [environments.host_index.add(name, "1.0") for name in names]
        home, job = await environments.start(), await environments.start()
        await home.install(*wheels)
        await job.sandbox.offer(await home.sandbox.catalog())
        await job.sandbox.write_file("helpers.py", "def fit():\n    import in_module\n")
        await job.run("class Model:\n    def fit(self): import in_method\nmodel = Model(); del Model")
        code = "%time 1\nimport helpers\nif True:\n    from in_cell import *\nimport no_such_module"
        await job.sandbox.operate(job_requests.install_imports, code=code)
        await job.packages.close()
        assert await job.run("import in_cell, in_method, in_module") == ""
        assert await job.run("import unused") == "ModuleNotFoundError"
    finally:
        await environments.close()
