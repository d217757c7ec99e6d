"""Parses numbers that have a decimal point or a decimal comma, and perhaps thousands separators.

`1,234` is 1234 in an English file and 1.234 in a German file. A file has only one decimal mark, so an unambiguous
number such as `2,5` decides how all other numbers in the file are read.
"""

from __future__ import annotations

import math
import re
from decimal import Decimal, InvalidOperation

_PYTHON_NUMBER = re.compile(r"[+-]?(?:(?:\d++\.?\d*+|\.\d+)(?:e[+-]?\d+)?|inf(?:inity)?|nan)", re.IGNORECASE | re.ASCII)
_WITH_THOUSANDS = re.compile(
    r"(?P<integer>[+-]?[1-9]\d{0,2}(?P<separator>[., '])\d{3}(?:(?P=separator)\d{3})*)"
    r"(?:(?!(?P=separator))(?P<mark>[.,])(?P<fraction>\d*))?",
    re.ASCII,
)
# Typographic minus signs, spaces and apostrophes, and the full-width characters of East Asian text.
_TO_ASCII = str.maketrans({"\u2212": "-", "\xa0": " ", "\u202f": " ", "\u2009": " ", "\u2019": "'"})
_FULL_WIDTH_OFFSET = 0xFEE0  # from the code point of an ASCII character to that of its full-width form
_TO_ASCII |= {_FULL_WIDTH_OFFSET + ord(character): character for character in "0123456789+-.,"}
_MARK_NAMES = {".": "point", ",": "comma"}
_MAX_DIGITS = 640  # `int` converts this many digits under every setting of `sys.set_int_max_str_digits`.


def number_readings(text: str) -> dict[str, str]:
    """Map each decimal mark with which `text` is a number to that number in Python's syntax.

    >>> number_readings("1,234"), number_readings("2,5"), number_readings("oak")
    ({'.': '1234.0', ',': '1.234'}, {',': '2.5'}, {})
    """
    text = text.translate(_TO_ASCII).strip()
    readings = {}
    for mark, other_mark in ((".", ","), (",", ".")):
        with_point = text.replace(mark, ".")
        if other_mark not in text and _PYTHON_NUMBER.fullmatch(with_point):
            readings[mark] = with_point
            continue
        match = _WITH_THOUSANDS.fullmatch(text)
        if match and match["separator"] != mark and match["mark"] in (mark, None):
            integer = match["integer"].replace(match["separator"], "")
            readings[mark] = f"{integer}.{match['fraction'] or 0}"
    return readings


class NumberParser:
    """Parses the numbers of one file. The message of each `ValueError` completes a sentence about the field.

    Attributes:
        mark: The file's decimal mark, or None while it is unknown.
        usual_mark: The decimal mark that files with this delimiter usually have. While `mark` is unknown, an ambiguous
            float that contains `usual_mark` is read with it.
        evidence: The field from which `mark` was inferred, for error messages.
        is_assumed: Whether `mark` was only taken from `usual_mark`.
    """

    def __init__(self, mark: str | None, usual_mark: str) -> None:
        self.mark = mark
        self.usual_mark = usual_mark
        self.evidence = ""
        self.is_assumed = False

    def infer_mark(self, text: str) -> None:
        """Take the decimal mark from `text`, if the mark is still unknown and `text` is unambiguous."""
        if self.mark is None:
            readings = number_readings(text)
            if len(readings) == 1:
                (self.mark,) = readings
                self.evidence = text

    def _to_python_syntax(self, text: str, may_assume: bool) -> str:
        """Return the number as Python writes it. With `may_assume`, `usual_mark` may decide an ambiguous number."""
        readings = number_readings(text)
        if not readings:
            raise ValueError("is not a number")
        has_two_readings = len(readings) == 2
        if has_two_readings and (self.mark is None or self.is_assumed):
            if readings["."] == readings[","]:
                return readings["."]
            if not (may_assume and self.usual_mark in text):
                raise ValueError(f'may be {readings["."]} or {readings[","]}; pass decimal="." or decimal=","')
        if self.mark is None:
            self.mark = self.usual_mark if has_two_readings else next(iter(readings))
            self.is_assumed = has_two_readings
            self.evidence = text
        if self.mark not in readings:
            because = f", as {self.evidence!r:.80} in the same file has" if self.evidence else ""
            raise ValueError(f"is not a number with a decimal {_MARK_NAMES[self.mark]}{because}")
        return readings[self.mark]

    def parse_float(self, text: str) -> float:
        # Fast path: Python's own parser, wherever it cannot misread the text.
        if text.isascii() and "_" not in text and (self.mark == "." or "." not in text):
            try:
                number = float(text)
                if math.isfinite(number):
                    return number
            except ValueError:
                pass
        number = float(self._to_python_syntax(text, may_assume=True))
        if math.isinf(number) and "inf" not in text.lower():
            raise ValueError("is too large for a float")
        return number

    def parse_int(self, text: str) -> int:
        if text.isascii() and text.isdigit() and len(text) <= _MAX_DIGITS:
            return int(text)
        try:
            # In a column of integers, `1.000` is as likely to be a thousand as one, so no mark is assumed.
            number = Decimal(self._to_python_syntax(text, may_assume=False))
        except InvalidOperation:
            raise ValueError("has too large an exponent") from None
        if not number.is_finite() or number != number.to_integral_value():
            raise ValueError("is not a whole number")
        if number and number.adjusted() >= _MAX_DIGITS:
            raise ValueError(f"has more than {_MAX_DIGITS} digits; read the column as str")
        return int(number)
