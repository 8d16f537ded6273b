"""Turns tokens into text one at a time, through their bytes."""

import codecs
import re
from collections.abc import Callable

import tokenizers

# A token's bytes, given its id and whether it starts the text.
Spelling = Callable[[int, bool], bytes]

BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes printable bytes as themselves, and the others as U+0100 onwards."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


BYTE_LEVEL = _byte_level_alphabet()


class Speller:
    """Asks a tokenizer's own decoder for each token's bytes, once."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, keep_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._keep_special_tokens = keep_special_tokens
        self._known: dict[tuple[int, bool], bytes] = {}
        # Some decoders drop the space before the first word, so later tokens are decoded behind another.
        self._lead = next(
            ([token] for token in range(tokenizer.get_vocab_size()) if self._is_a_word(token)), []
        )

    def __call__(self, token: int, first: bool) -> bytes:
        if (token, first) not in self._known:
            self._known[token, first] = self._spell(token, [] if first else self._lead)
        return self._known[token, first]

    def _is_a_word(self, token: int) -> bool:
        return str(self._tokenizer.decode([token])).isalnum()

    def _spell(self, token: int, lead: list[int]) -> bytes:
        name = self._tokenizer.id_to_token(token) or ""
        skip = not self._keep_special_tokens
        alone: str = self._tokenizer.decode([token], skip)
        if "\ufffd" in alone:
            if match := BYTE_FALLBACK.fullmatch(name):
                return bytes.fromhex(match[1])
            if all(letter in BYTE_LEVEL for letter in name):
                return bytes(BYTE_LEVEL[letter] for letter in name)
        text: str = self._tokenizer.decode([*lead, token], skip)
        return text.removeprefix(self._tokenizer.decode(lead)).encode()


class Detokenizer:
    """The pieces that it returns add up to a decode of all the tokens at once."""

    def __init__(self, spell: Spelling, is_at_start: bool = True) -> None:
        self._spell = spell
        self._is_at_start = is_at_start
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: int) -> str:
        """The characters that the token completes."""
        spelled = self._spell(token, self._is_at_start)
        # A skipped special token leaves the next one first.
        self._is_at_start = self._is_at_start and not self._spell(token, False)
        return self._utf8.decode(spelled)

    def flush(self) -> str:
        """A replacement character, if the text ends in half of one."""
        return self._utf8.decode(b"", final=True)
