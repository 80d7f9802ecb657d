"""Gives chat templates their date, which neither the time zone nor the locale changes."""

import calendar
import datetime
import re

_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_MONTHS = "January February March April May June July August September October November December"
# What the C locale means by these.
_SPELT_OUT = {"c": "%a %b %e %H:%M:%S %Y", "x": "%m/%d/%y", "X": "%H:%M:%S", "r": "%I:%M:%S %p"}


def today() -> datetime.date:
    return datetime.datetime.now(datetime.UTC).date()


def strftime(date: datetime.date, format: str) -> str:
    """Formats the date in English. A day with no time stands for its midnight."""
    day, month = _DAYS.split()[date.weekday()], _MONTHS.split()[date.month - 1]
    fields = date.timetuple()
    own = {"A": day, "a": day[:3], "B": month, "b": month[:3], "h": month[:3]}
    own |= {"p": "AM" if fields.tm_hour < 12 else "PM", "s": str(calendar.timegm(fields))}
    for codes in (_SPELT_OUT, own):
        format = re.sub("%(.)", lambda found: codes.get(found[1], found[0]), format)  # noqa: B023
    return date.strftime(format)
