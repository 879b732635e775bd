"""Tell a conflict among PyPI packages in the user's terms: by the fewest of their requirements that cause it."""

from __future__ import annotations

from dataclasses import replace

from dsenv.errors import NoFitError
from dsenv.resolve.uv.compile import CONFLICT_HEADLINE, PYPI_CONFLICT, Query
from dsenv.resolve.uv.resolver import PypiResolver


def smallest_conflict(resolver: PypiResolver, query: Query, error: NoFitError) -> NoFitError:
    """Return the error for a query that failed with `error`, once every requirement that plays no part is dropped."""
    kept = list(query.requirements)
    size = len(kept) // 2
    while size:
        start = 0
        while start < len(kept):
            fewer = kept[:start] + kept[start + size :]
            if fewer and (smaller := _conflict(resolver, replace(query, requirements=fewer))):
                kept, error = fewer, smaller
            else:
                start += size
        size //= 2
    if len(kept) == 1:
        headline = f"Your requirement {kept[0]} cannot be met:"
    else:
        headline = f"Your requirements {' and '.join(kept)} cannot be met together:"
    return NoFitError(error.code, error.message.replace(CONFLICT_HEADLINE, headline), error.hint)


def _conflict(resolver: PypiResolver, query: Query) -> NoFitError | None:
    try:
        resolver.resolve(query)
    except NoFitError as error:
        return error if error.code == PYPI_CONFLICT else None
    return None
