"""Lock the wheel that an extension's project has attached to its release."""

from __future__ import annotations

from zipfile import BadZipFile

from packaging.version import Version

from dsenv.context import Context
from dsenv.errors import NoFitError, SurroundingsError
from dsenv.fetch import query_cache
from dsenv.lock.locate import release_url
from dsenv.lock.model import PypiFile
from dsenv.model.request import RELEASES
from dsenv.resolve.answer import Answer
from dsenv.resolve.inspect.binary_needs import needs_of_file
from dsenv.resolve.previous.pins import PreviousPins
from dsenv.stack import binaries
from dsenv.stack.extensions import PrebuiltWheel

_OR_COMPILE = "To compile it instead, pass --no-prebuilt."


def lock_prebuilt(
    context: Context, answer: Answer, wheel: PrebuiltWheel, previous: PreviousPins | None
) -> tuple[PypiFile, Version]:
    """Return the lock's entry, and the glibc that the wheel needs.

    A release host publishes no hashes, so the wheel is downloaded. If that fails, so does the solve: to compile it
    then would make the lock depend on whether the host answers.
    """
    unhashed = PypiFile(f"{RELEASES}/{wheel.tag}", wheel.file, "")
    if previous and previous.keeps(unhashed.name):
        for kept in previous.lock.pypi:
            if (kept.index, kept.file) == (unhashed.index, unhashed.file):
                return kept, min(Version(previous.lock.min_glibc), answer.problem.target.glibc)
    url = release_url(context.downloads, unhashed)
    sha256 = _download(context, url, wheel.file)
    try:
        needs = needs_of_file(context.table, context.downloads.path(wheel.file, sha256))
    except BadZipFile as error:
        query_cache.save(("release", url), None)
        raise SurroundingsError("bad-index", f"What {url} answered is not a wheel.", _OR_COMPILE) from error
    why = binaries.misfit(context.table, needs, answer.stack["torch"]) or binaries.glibc_misfit(
        answer.problem.target, needs
    )
    if why:
        raise NoFitError(binaries.NO_BINARY, f"Whatever its name says, {wheel.file} {why}.", _OR_COMPILE)
    return PypiFile(unhashed.index, wheel.file, sha256), max(wheel.glibc, Version(needs.glibc or "2.0"))


def _download(context: Context, url: str, name: str) -> str:
    """Return the sha256 of the file, which is then in the cache."""
    known = None if context.site.refresh else query_cache.load(("release", url), query_cache.FOREVER)
    if known and context.downloads.has(name, known, trust_ctime=True):
        return str(known)
    try:
        with context.progress.step(f"Fetching {name}, to lock its hash"):
            sha256 = context.downloads.fetch_unhashed(url, name)
    except SurroundingsError as error:
        hint = f"Name a mirror with DSENV_RELEASES_URL, or a folder that has the wheel with --find-links. {_OR_COMPILE}"
        raise SurroundingsError(error.code, f"The prebuilt wheel cannot be locked. {error.message}", hint) from error
    query_cache.save(("release", url), sha256)
    return sha256
