"""A real Slurm with one node, on loopback. The node has its own /tmp, and sees none of our packages."""

import contextlib
import os
import shlex
import subprocess

import psutil

from fabric_kernel.testing.notebook import until
from tests.support.far_account import hiding_this_computer, visible_folder
from tests.support.needs import missing, need_program
from tests.support.sshd import Sshd, free_port

_CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={controller}
SlurmdPort={node}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
SchedulerParameters=sched_min_interval=0,batch_sched_delay=0
SlurmdParameters=config_overrides
MpiDefault=none
MessageTimeout=60
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4 RealMemory=4000 Gres=gpu:a100:1
PartitionName=main Nodes=ALL Default=YES State=UP
PartitionName=short Nodes=ALL MaxTime=30 State=UP
"""
_START = """
cd {folder} && hostname localhost && mkdir state spool && {mungekey} -c -k key || exit
{munged} -f -S {folder}/munge --key-file key --pid-file munged.pid --seed-file seed --log-file munged.log
{slurmctld} -D 2>slurmctld.log &
{slurmd} -D 2>slurmd.log &
while :; do wait; sleep 1; done
"""


class Slurm:
    """`with Slurm() as slurm:` gives `config`, the value for SLURM_CONF, and runs Slurm's commands."""

    def __enter__(self):
        programs = {name: need_program(name) for name in ("mungekey", "munged", "slurmctld", "slurmd")}
        if os.geteuid() != 0:
            missing("Root, for Slurm,")
        with contextlib.ExitStack() as stack:
            self.folder = folder = stack.enter_context(visible_folder())
            self.config = folder / "slurm.conf"
            self.config.write_text(_CONFIG.format(folder=folder, controller=free_port(), node=free_port()))
            (folder / "gres.conf").write_text("Name=gpu Type=a100 File=/dev/null\n")
            self._env = {"PATH": os.environ["PATH"], "SLURM_CONF": str(self.config)}
            # Every daemon and job ends with the first process of this PID namespace.
            apart = ["unshare", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
            script = _START.format(folder=shlex.quote(str(folder)), **programs)
            command = [*hiding_this_computer(folder), *apart, "sh", "-c", script]
            self._daemons = subprocess.Popen(command, env=self._env, stdin=subprocess.DEVNULL)
            stack.callback(self._stop)
            until(lambda: self._daemons.poll() or "idle" in self.run("sinfo", "-h", "-o%T", check=False))
            assert self._daemons.poll() is None
            self._cleanup = stack.pop_all()
        return self

    def login_node(self):
        """An SSH server whose sessions reach this cluster."""
        return Sshd(settings=[f"SetEnv SLURM_CONF={self.config}"])

    def __exit__(self, *_):
        self._cleanup.close()

    def run(self, *argv, check=True):
        finished = subprocess.run(argv, env=self._env, cwd="/", capture_output=True, text=True, check=check)
        return finished.stdout.strip()

    def jobs(self, states="pending,running,completing"):
        return self.run("squeue", "-h", f"--states={states}", "-o%A").split()

    def _stop(self):
        first = psutil.Process(self._daemons.pid).children() if self._daemons.poll() is None else []
        for process in first:
            process.kill()
        self._daemons.wait()
