"""The moment after which no release may be used: `exclude-newer`, as a day, a time or a span."""

from __future__ import annotations

import re
from datetime import date, datetime, time, timedelta, timezone

_END_OF_DAY = time(23, 59, 59)
_UNITS = {
    "weeks": "w|wks?|weeks?",
    "days": "d|days?",
    "hours": "h|hrs?|hours?",
    "minutes": "m|mins?|minutes?",
    "seconds": "s|secs?|seconds?",
}
_IN_WORDS = re.compile("".join(rf"(?:(?P<{unit}>\d{{1,6}}) *(?:{names}),? *)?" for unit, names in _UNITS.items()))
_ISO_8601 = re.compile(
    r"p(?:(?P<weeks>\d{1,6})w)?(?:(?P<days>\d{1,6})d)?"
    r"(?:t(?:(?P<hours>\d{1,6})h)?(?:(?P<minutes>\d{1,6})m)?(?:(?P<seconds>\d{1,6})s)?)?"
)


def parse_cutoff(text: str) -> datetime:
    """Return the last moment that the text allows, in UTC. Raise ValueError for anything else.

    A span ends at the last full hour, so that the answers of one hour can be reused.
    """
    spelt = text.strip().lower().removesuffix(" ago")
    span = _IN_WORDS.fullmatch(spelt) or _ISO_8601.fullmatch(spelt)
    try:
        if span and span.lastgroup:
            lengths = {unit: int(count or 0) for unit, count in span.groupdict().items()}
            return (datetime.now(timezone.utc) - timedelta(**lengths)).replace(minute=0, second=0, microsecond=0)
        if re.fullmatch(r"\d{4}-\d\d-\d\d", spelt):
            return datetime.combine(date.fromisoformat(spelt), _END_OF_DAY, timezone.utc)
        if re.match(r"\d{4}-\d\d-\d\d[t ]", spelt):
            moment = re.sub(r"\.\d+", "", spelt.upper()).replace("Z", "+00:00")
            return datetime.fromisoformat(moment).astimezone(timezone.utc)
    except (ValueError, OverflowError):
        pass
    raise ValueError(f"{text!r} is not a date such as 2023-06-30, or a span such as '7 days'")


def last_day(text: str) -> str:
    """Return the last day of which the text allows all. For no text, that is ""."""
    if not text:
        return ""
    return str((parse_cutoff(text) + timedelta(seconds=1)).date() - timedelta(days=1))
