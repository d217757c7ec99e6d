"""Numbers as people write them: with a decimal point or comma, and with their thousands set apart."""

from __future__ import annotations

import math
import re
from decimal import Decimal, InvalidOperation

_PLAIN = re.compile(r"[+-]?(?:(?:\d++\.?\d*+|\.\d+)(?:e[+-]?\d+)?|inf(?:inity)?|nan)", re.IGNORECASE | re.ASCII)
_GROUPED = re.compile(r"([+-]?[1-9]\d{0,2}([., '])\d{3}(?:\2\d{3})*)(?:(?!\2)([.,])(\d*))?", re.ASCII)
_SPELLINGS = str.maketrans({"\u2212": "-", "\xa0": " ", "\u202f": " ", "\u2009": " ", "\u2019": "'"})
_SPELLINGS |= {0xFEE0 + ord(x): x for x in "0123456789+-.,"}  # their full-width forms
_NAMES = {".": "point", ",": "comma"}
_DIGITS = 640  # what `int` converts however Python is set up


def readings(text: str) -> dict[str, str]:
    """For each decimal mark with which `text` is a number, that number as Python writes it."""
    text = text.translate(_SPELLINGS).strip()
    found = {}
    for mark, other in (".,", ",."):
        if other not in text and _PLAIN.fullmatch(plain := text.replace(mark, ".")):
            found[mark] = plain
        elif (match := _GROUPED.fullmatch(text)) and match[2] != mark and match[3] in (mark, None):
            found[mark] = f"{match[1].replace(match[2], '')}.{match[4] or 0}"
    return found


class Numerals:
    """Reads the numbers of one file, all of which have the same decimal mark.

    Args:
        mark: The decimal mark, if it is known.
        usual: The mark that files with this delimiter have. A float that has it, and reads both ways, is read by it.
    """

    def __init__(self, mark: str | None, usual: str) -> None:
        self.mark, self.usual, self.witness = mark, usual, ""
        self.is_assumed = False

    def learn(self, text: str) -> None:
        if self.mark is None and len(found := readings(text)) == 1:
            (self.mark,), self.witness = found, text

    def _plain(self, text: str, may_assume: bool) -> str:
        if not (found := readings(text)):
            raise ValueError("is not a number")
        if self.mark is None or self.is_assumed:
            if len(found) == 2 and found["."] == found[","]:
                return found["."]
            if len(found) == 2 and not (may_assume and self.usual in text):
                raise ValueError(f'may be {found["."]} or {found[","]}; pass decimal="." or decimal=","')
        if self.mark is None:
            self.is_assumed = len(found) == 2
            self.mark, self.witness = self.usual if self.is_assumed else next(iter(found)), text
        if self.mark not in found:
            source = f", as {self.witness!r:.80} in the same file has" * bool(self.witness)
            raise ValueError(f"is not a number with a decimal {_NAMES[self.mark]}{source}")
        return found[self.mark]

    def real(self, text: str) -> float:
        if text.isascii() and "_" not in text and (self.mark == "." or "." not in text):
            try:
                if math.isfinite(number := float(text)):
                    return number
            except ValueError:
                pass
        if math.isinf(number := float(self._plain(text, may_assume=True))) and "inf" not in text.lower():
            raise ValueError("is too large for a float")
        return number

    def whole(self, text: str) -> int:
        if text.isascii() and text.isdigit() and len(text) <= _DIGITS:
            return int(text)
        try:  # among whole numbers, `1.000` is at least as likely to be a thousand
            number = Decimal(self._plain(text, may_assume=False))
        except InvalidOperation:
            raise ValueError("has too large an exponent") from None
        if not number.is_finite() or number != number.to_integral_value():
            raise ValueError("is not a whole number")
        if number and number.adjusted() >= _DIGITS:
            raise ValueError(f"has more than {_DIGITS} digits; read the column as str")
        return int(number)
