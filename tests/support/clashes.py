"""Tiny packages that install together and then do not work together."""

BASE_LIB = {
    "1.0": "2021-01-01",
    "1.1": "2021-06-01",
    "1.2": "2022-01-01",
    "2.0": "2023-01-01",
    "2.1": "2024-01-01",
    "3.0": "2025-01-01",
}


def add_to(index):
    def wheel(name, code, requires=(), version="1.0", day="2021-03-01", **more_files):
        module = name.replace("-", "_")
        files = {f"{module}/__init__.py": code} | {f"{module}/{file}.py": text for file, text in more_files.items()}
        index.wheel(name, version, requires, files, day=day)

    for version, day in BASE_LIB.items():
        names = ["old_name"] if version < "2" else ["new_name"]
        wheel("base-lib", "".join(f"{name} = 1\n" for name in names), version=version, day=day)
    wheel("old-user", "from .core import x", ["base-lib"], core="from base_lib import (\n    old_name as x,  # :)\n)")
    wheel("around-old-user", "import old_user", ["old-user"])
    wheel("new-user", "", ["base-lib"])
    wheel("new-user", "", ["base-lib"], "1.5", "2022-06-01")
    wheel("new-user", "from base_lib import new_name", ["base-lib"], "2.0", "2023-06-01")
    wheel("new-user", "from base_lib import new_name", ["base-lib"], "2.1", "2024-06-01")

    for version, floor in (("1.0", "2.0"), ("1.1", "2.0"), ("2.0", "2.4"), ("3.0", "2.6")):
        extras = [f"torch>={floor},<2.7; extra == 'torch'", "torch>=99; extra == 'dev'"]
        wheel("trainer-lib", "", extras, version)
    wheel("sinking-lib", "", [], "0.1")
    wheel("sinking-lib", "", ["base-lib<3"], "1.0")
    wheel("sinking-lib", "", ["base-lib", "torch>=2.6; extra == 'torch'"], "2.0")
    wheel("eager-lib", "", ["base-lib"], "1.0")
    wheel("eager-lib", "", ["base-lib>=3"], "2.0")
    wheel("capping-lib", "", ["deepspeed>=0.10,<=0.16.9; extra == 'deepspeed'"])

    index.wheel("cachetools", "5.0")
    index.wheel("oddly-named", "1.0", files={"helper.py": ""})
    wheel("forgetful", "from . import inner", inner="import os, cachetools.keys")
    optional = '"""\nimport cachetools\n"""\ntry:\n    import cachetools\nexcept ImportError:\n    pass\n'
    wheel("careful", optional, unused="import cachetools")
    wheel("sly", "if True:\n    import cachetools\n    import base_lib; base_lib.old_name", ["base-lib"])
    wheel("with-extra", "import helper", ["plain; extra == 'all'", "oddly-named; extra == 'all'"])
    advice = (
        "from importlib.util import find_spec\nif not find_spec('helper'): raise ImportError('Run `pip install %s`.')"
    )
    wheel("adviser", advice % "Oddly_Named", ["oddly-named; extra == 'all'"])
    wheel("bad-adviser", advice % "oddly-named")
    wheel("wants-stranger", "import in_house")

    wheel("ancient", "from collections import Mapping")
    wheel("crasher", "import os; os.abort()")
    wheel("hanger", "import time; time.sleep(600)")
    wheel("quitter", "raise SystemExit(0)")
    wheel("needs-gpu", "raise OSError('libcuda.so.1: cannot open shared object file')")
    wheel("downloader", "import socket; socket.create_connection(('127.0.0.1', 9))")
    fallback = "except OSError:\n    raise ValueError('numpy.dtype size changed')"
    wheel("tries-network", f"import socket\ntry:\n    socket.create_connection(('127.0.0.1', 9))\n{fallback}")
    wheel("mpi4py", "", MPI="raise ImportError('libmpi.so.40: cannot open shared object file')")
    index.sdist("fragile", "1.0")
    index.sdist("fragile", "2.0", [], {"setup.py": "raise SystemExit('fragile.c:1:1: error: no such thing')"})
