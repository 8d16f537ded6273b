"""Reads the files that people write."""

import codecs
from pathlib import Path

from draftline_server.errors import Fatal


def read_file(flag: str, path: Path) -> str:
    try:
        contents = path.read_bytes()
        is_utf16 = contents.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # As PowerShell writes.
        return contents.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        raise Fatal(f"{flag} names {path}, which is not UTF-8: save it as that") from None
    except OSError as error:
        raise Fatal(f"{flag} names {path}, which cannot be read: {error.strerror}") from None
