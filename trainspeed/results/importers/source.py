"""A file as people really save it, as plain text."""

from __future__ import annotations

import math
import re
import string
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from trainspeed.compare import cards
from trainspeed.errors import InputError
from trainspeed.names import UNKNOWN_DEVICE

MAX_BYTES = 64 * 2**20
MAX_ROWS = 200_000
MAX_LINES = 1_000_000
MAX_NAME = 200
# GB2312 is the common part of GBK. The rest would also match a Western accent with the letter after it.
ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "gb2312", "cp1252"]
COLOUR = r"\x1b\[[\d;]*m"  # of a terminal
_FULL_WIDTH = {ord(char) + 0xFEE0: char for char in string.ascii_letters + string.digits}


class NotResults(InputError):
    """A file of some other kind. In a folder, that is no error."""


class Unfinished(InputError):
    """The log of a run that never ended."""


def read_bytes(path: Path, first: int | None = None) -> bytes:
    try:
        if str(path) == "-":
            data = sys.stdin.buffer.read(MAX_BYTES + 1)
        else:
            with open(path, "rb") as file:
                if first:
                    return file.read(first)
                data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES >> 20} MB; split it, or import a database")
    return data


def decode(path: Path, data: bytes) -> str:
    import charset_normalizer

    if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise NotResults(f"{path} is a workbook or an archive; save the sheet as CSV, or unpack it")
    data = re.sub(COLOUR.encode(), b"", data)  # They would count against the right encoding.
    # Tables and logs are not prose, so they are neither refused for their symbols nor matched to a language.
    match = charset_normalizer.from_bytes(
        data, cp_isolation=ENCODINGS, chunk_size=32, threshold=math.inf, language_threshold=math.inf
    ).best()
    if match is None or "\0" in (text := str(match)):
        raise NotResults(f"{path} is not text in UTF-8, UTF-16, GB2312 or Windows-1252; save it as UTF-8")
    text = re.sub(r"\r+\n|\r", "\n", text.replace("\ufeff", "").removesuffix("\x1a"))
    text = re.sub(COLOUR, "", text).translate(_FULL_WIDTH)  # colours in UTF-16; CJK keyboards
    if text.count("\n") > MAX_LINES:
        raise InputError(f"{path} is over the limit of {MAX_LINES:,} lines; split it")
    return text


@dataclass(frozen=True)
class Source:
    path: Path
    text: str
    # --device, for a file that names none.
    fallback_device: str | None = None

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    def error(self, line: int, cause: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {cause}")

    def name(self, line: int, what: str, text: str) -> str:
        name = re.sub(r"^\*\*(.+)\*\*$", r"\1", " ".join(text.split()))
        if not name or len(name) > MAX_NAME:
            raise self.error(line, f"{what} must have 1 to {MAX_NAME} characters")
        return name

    def device(self, line: int, named: str | None) -> str:
        if not named or named.strip().casefold() in ("", UNKNOWN_DEVICE):
            named = self.fallback_device
        return cards.device_name(self.name(line, "the device", named)) if named else UNKNOWN_DEVICE
