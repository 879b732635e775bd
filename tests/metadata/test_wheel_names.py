"""What reading a wheel tells of a name: that it is there, that it is not, or nothing."""

import io
from zipfile import ZipFile

import pytest

from dsenv.metadata.wheel_names import WheelNames
from dsenv.model.project import Use

FILES = {
    "lib/__init__.py": "from .core import Trainer, run as start\nfrom .stars import *\ntry:\n    import x as y\nexcept E:\n    z = 1",
    "lib/core.py": """
from dataclasses import dataclass
from other import Foreign
class Base:
    def __init__(self, model, *, seed=0): ...
class Trainer(Base): ...
class Open:
    def __init__(self, **options): ...
class Renamed:
    @deprecate_kwarg("tokenizer", new_name="processor")
    def __init__(self, processor): ...
@dataclass
class Arguments:
    rate: float = 1
@dataclass
class More(Arguments):
    steps: int = 1
@dataclass
class Mixed(Foreign):
    own: int = 1
def run(fast=False): ...
@wrapped
def hidden(fast=False): ...
""",
    "lib/stars.py": "__all__ = ['listed']\ndef listed(): ...\ndef unlisted(): ...",
    "lib/space/inner.py": "",
    "lib/lazy/__init__.py": "if TYPE_CHECKING:\n    from .a import Sure\nelse:\n    sys.modules[__name__] = _LazyModule(['Named'])",
    "lib/lazy/a.py": "class Sure: ...",
    "lib/scanned/__init__.py": "sys.modules[__name__] = _LazyModule(define_import_structure(_file))",
    "lib/scanned/forgotten.py": "__all__ = ['Model']\nclass Model: ...",
    "lib/dynamic.py": "def __getattr__(name):\n    return getattr(core, name)",
    "lib/foreign.py": "from other import *",
    "lib/future.py": "def later[T](: new syntax",
}


@pytest.fixture(scope="module")
def names():
    with ZipFile(io.BytesIO(), "w") as wheel:
        for path, text in FILES.items():
            wheel.writestr(path, text)
        yield WheelNames(wheel)


@pytest.mark.parametrize(
    ("dotted", "argument", "verdict"),
    [
        *(
            (f"lib.{name}", "", True)
            for name in ["Trainer", "start", "y", "z", "listed", "core", "space.inner", "Trainer.method"]
        ),
        *((f"lib.{name}", "", False) for name in ["run", "unlisted", "gone", "core.gone", "gone.deeper", "space.gone"]),
        ("lib.lazy.Sure", "", True),
        ("lib.lazy.Named", "", None),
        ("lib.lazy.Gone", "", False),
        ("lib.scanned.Model", "", True),
        ("lib.scanned.Gone", "", False),
        ("lib.dynamic.Arguments", "", None),
        ("lib.dynamic.nowhere", "", False),
        ("lib.foreign.anything", "", None),
        ("lib.future.later", "", True),
        ("lib.Trainer", "seed", True),
        ("lib.Trainer", "tokenizer", False),
        ("lib.core.Open", "anything", None),
        ("lib.core.Renamed", "tokenizer", True),
        ("lib.core.Renamed", "other", False),
        ("lib.core.More", "rate", True),
        ("lib.core.More", "other", False),
        ("lib.core.Mixed", "other", None),
        ("lib.start", "fast", True),
        ("lib.start", "slow", False),
        ("lib.core.hidden", "slow", None),
        ("lib.gone", "fast", None),
    ],
)
def test_a_name_or_an_argument(names, dotted, argument, verdict):
    assert names.has(Use(dotted, argument)) is verdict
