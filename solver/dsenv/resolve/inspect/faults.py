"""All that is known not to work among an answer's packages."""

from __future__ import annotations

from functools import lru_cache

from dsenv.resolve.answer import Answer
from dsenv.resolve.facts import Fault
from dsenv.resolve.inspect.binaries import Binaries
from dsenv.resolve.inspect.code import faults_in_code
from dsenv.resolve.inspect.imports import faults_in_imports
from dsenv.resolve.inspect.metadata import faults_in_metadata
from dsenv.resolve.rules import broken_rules


@lru_cache(maxsize=1)  # an answer stays the same while facts yield
def faults_of(answer: Answer) -> list[Fault]:
    among_packages = [*faults_in_metadata(answer), *faults_in_imports(answer), *broken_rules(answer)]
    return [*among_packages, *Binaries(answer).faults(), *faults_in_code(answer)]
