"""An environment that borrows this Python's packages and this machine's compilers, for machines without a network.

It has dsenv's own build settings and hook, and so differs from a created one only in where its files come from.
"""

import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from dsenv.context import Context
from dsenv.install.environment import Environment
from dsenv.install.toolkit import build_settings
from dsenv.install.toolkit.cuda_links import link_cuda
from dsenv.lock.format.read import read_lock
from dsenv.lock.model import PypiFile
from dsenv.machine.detect import detect_machine
from dsenv.model.machine import Target
from dsenv.proof.installed import Installed
from dsenv.proof.project import ProjectToProve
from dsenv.proof.prove import Proof
from dsenv.proof.runner import LocalRunner
from dsenv.table.load import shipped_table

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
FRAMEWORKS = ("accelerate", "transformers", "peft", "trl", "datasets", "lightning", "pytorch-lightning")


class Borrowed:
    def __init__(self, folder, without=("mpi4py",), ops=("cpu_adam", "fused_adam")):
        """`without` names packages by their folders. Lightning would start this machine's MPI, which is not tested."""
        self.folder = Path(folder)
        self.environment = Environment(self.folder / "env")
        self.site = self.environment.site_packages(PYTHON)
        self.context = Context(shipped_table())
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", self.environment.prefix], check=True)
        self._link_packages(without)
        self.lock = self._lock(ops)
        shutil.copy(Path(__file__).with_name("plant.py"), self.site / "_plant.py")
        (self.site / "plant.pth").write_text("import _plant; _plant.apply()\n")
        cuda_home = str(Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").resolve().parents[1])
        settings = build_settings.settings_for(self.environment, self.lock, cuda_home, Path())
        for name in ("gcc", "g++"):
            (self.environment.prefix / f"bin/{settings['triplet']}-{name}").symlink_to(shutil.which(name))
        link_cuda(self.environment, self.site, cuda_home)
        build_settings.write(self.environment, self.lock, settings)

    def _lock(self, ops):
        machine = detect_machine(self.context.table)
        sample = read_lock(Path(__file__).parents[1] / "samples/format-3.lock")
        target = Target((machine,)) if machine.gpus else sample.target
        stack = replace(
            sample.stack,
            python=PYTHON,
            torch=version("torch"),
            deepspeed=version("deepspeed"),
            arch_list=tuple(str(gpu.capability) for gpu in target.gpus),
            ops={op: self.context.table.ops[op].builder for op in ops},
        )
        installed = Installed(self.environment.prefix, PYTHON).packages.values()
        pypi = tuple(
            PypiFile("pypi", f"{one.name.replace('-', '_')}-{one.version}-py3-none-any.whl", "") for one in installed
        )
        return replace(sample, target=target, stack=stack, conda=(), pypi=pypi, direct=(), recipes=())

    def _link_packages(self, without):
        """As on sys.path, the first of each name wins."""
        taken = {*without, "__pycache__"}
        for folder in (Path(entry) for entry in sys.path if any(Path(entry).glob("*.dist-info"))):
            for path in folder.iterdir():
                name = path.name.partition("-")[0].lower() if path.suffix == ".dist-info" else path.name
                if name not in without and (name, path.suffix) not in taken and "dsenv" not in name:
                    taken.add((name, path.suffix))
                    (self.site / path.name).symlink_to(path)

    def proof(self, configs=None, env=None, **options):
        asked = ("torch", "deepspeed", *FRAMEWORKS)
        project = ProjectToProve(asked, (), (), configs or {})
        scratch = Path(tempfile.mkdtemp(dir=self.folder))
        runner = LocalRunner(scratch, {"PYTHONPATH": "", **(env or {})})
        return Proof(self.context, self.environment.prefix, self.lock, project, runner, **options)

    def build(self, proof, fresh=False):
        return proof.build_ops([gpu.capability for gpu in self.lock.target.gpus], fresh=fresh, keep=True, use_gpu=True)
