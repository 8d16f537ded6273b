"""A model's tokenizer and chat template."""

import json
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from draftline_engine.errors import InvalidRequest, LoadError, first_line
from draftline_engine.request import Message, Tool, ToolCall
from draftline_engine.text.detokenizer import Detokenizer, Speller
from draftline_engine.text.json_text import read_object, write_json
from draftline_engine.text.search import any_of
from draftline_engine.tools.dialect import Dialect, Turn
from draftline_engine.tools.syntax import UNDECLARED_MARKERS


class Tokenizer:
    """Safe to use from several threads, and to send to a process that never imports PyTorch."""

    def __init__(
        self, encoder: tokenizers.Tokenizer, chat_template: str | None, named_tokens: Mapping[str, Any]
    ) -> None:
        # A checkpoint may have been saved with the settings of its training.
        encoder.no_padding()
        encoder.no_truncation()
        self._encoder = encoder
        self._template = chat_template
        self._named_tokens = named_tokens
        self._spellers = {keep: Speller(encoder, keep) for keep in (False, True)}
        markup = "".join([chat_template or "", *UNDECLARED_MARKERS])
        self.markers: dict[str, int] = {
            token.content: token_id
            for token_id, token in encoder.get_added_tokens_decoder().items()
            if token.special or (token.content.strip() and token.content in markup)
        }
        self._marker_pattern = any_of(self.markers)
        self.dialect = Dialect.of(chat_template, self._render_turns) if chat_template else Dialect()

    def __getstate__(self) -> dict[str, Any]:
        # That encoder would forget, on its way through a pickle, that markers are text.
        return {key: value for key, value in vars(self).items() if key != "_encoder_without_markers"}

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        from transformers import AutoTokenizer

        try:
            loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            template = loaded.get_chat_template() if loaded.chat_template else None
            tokenizer = cls(loaded.backend_tokenizer, template, dict(loaded.special_tokens_map))
        except Exception as error:
            raise LoadError(
                f"the tokenizer in {folder} did not load ({first_line(error)}): "
                "the folder needs the model's tokenizer.json"
            ) from error
        return tokenizer

    @property
    def vocabulary(self) -> dict[str, int]:
        return dict(self._encoder.get_vocab())

    @property
    def has_chat_template(self) -> bool:
        return self._template is not None

    @property
    def eos_token_id(self) -> int | None:
        return self.markers.get(self._named_tokens.get("eos_token", ""))

    def encode(self, text: str) -> list[int]:
        """A raw prompt. Special tokens in it count as such, and the model's start token comes once."""
        start = self._named_tokens.get("bos_token")
        return _encode(self._encoder, text, add_special_tokens=not (start and text.startswith(start)))

    def encode_chat(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> list[int]:
        """The prompt for the assistant's next turn. Only the template can write a marker."""
        # Markers in the caller's text go through the template in a disguise that no caller can guess.
        secret = secrets.token_hex(16)

        def disguise(text: str) -> str:
            return self._marker_pattern.sub(lambda m: f"{secret}{m[0].encode().hex()};", text)

        prompt = self.render(*_rewritten(messages, tools, disguise))
        if secret not in prompt:
            return self.encode_markup(prompt)
        token_ids = []
        for part in self.split_markers(prompt):
            if part in self.markers:
                token_ids.append(self.markers[part])
            else:
                text = re.sub(f"{secret}([0-9a-f]+);", lambda m: bytes.fromhex(m[1]).decode(), part)
                token_ids += self.encode_text(text)
        return token_ids

    def split_markers(self, text: str) -> list[str]:
        """Markers, and the text between them."""
        return [part for part in self._marker_pattern.split(text) if part]

    def encode_markup(self, text: str) -> list[int]:
        """A part of a prompt, in which markers count as such."""
        return _encode(self._encoder, text)

    def encode_text(self, text: str) -> list[int]:
        """A part of a prompt, in which markers are text."""
        return _encode(self._encoder_without_markers, text)

    def spellings(self, size: int) -> list[bytes]:
        """Each token's bytes in the middle of a text. A marker has none."""
        spell, markers = Speller(self._encoder, keep_special_tokens=False), set(self.markers.values())
        return [b"" if token in markers else spell(token, first=False) for token in range(size)]

    def detokenizer(self, keep_special_tokens: bool = False) -> Detokenizer:
        return Detokenizer(self._spellers[keep_special_tokens])

    def decode(self, token_ids: Iterable[int], keep_special_tokens: bool = False) -> str:
        detokenizer = self.detokenizer(keep_special_tokens)
        return "".join(map(detokenizer.push, token_ids)) + detokenizer.flush()

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
        return self._render_turns(*self.dialect.arrange(messages, tools))

    def _render_turns(self, turns: list[Turn], tools: list[Any] | None) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        if self._template is None:
            raise InvalidRequest("messages need a chat template, which this model lacks: send a prompt")
        try:
            rendered, _ = render_jinja_template(  # type: ignore[str-unpack]  # It returns a pair.
                [turns],
                tools,
                chat_template=self._template,
                add_generation_prompt=True,
                **self._named_tokens,
            )
        except Exception as error:
            # Templates refuse what their model was not trained on, such as roles out of turn.
            raise InvalidRequest(f"messages do not fit the chat template: {first_line(error)}") from error
        return str(rendered[0])

    @cached_property
    def _encoder_without_markers(self) -> tokenizers.Tokenizer:
        description = json.loads(self._encoder.to_str())
        # Special tokens stay listed, since the ids of the tokens added after them count on it.
        for token in description["added_tokens"]:
            token["special"] = token["content"] in self.markers
        encoder = tokenizers.Tokenizer.from_str(json.dumps(description))
        encoder.encode_special_tokens = True
        return encoder


def _rewritten(
    messages: Sequence[Message], tools: Sequence[Tool], rewrite: Callable[[str], str]
) -> tuple[list[Message], list[Tool]]:
    """All of a caller's text. JSON is rewritten once its escapes, which may hide anything, are undone."""

    def in_json(field: str, text: str) -> str:
        return rewrite(write_json(read_object(field, text)))

    turns = []
    for index, (role, content, calls, answered) in enumerate(messages):
        field = f"messages[{index}].tool_calls"
        calls = [
            ToolCall(rewrite(call_id), name, in_json(f"{field}[{place}].arguments", arguments))
            for place, (call_id, name, arguments) in enumerate(calls)
        ]
        turns.append(Message(role, rewrite(content), calls, rewrite(answered)))
    return turns, [
        Tool(tool.name, rewrite(tool.description), in_json(f"tools[{index}].parameters", tool.schema))
        for index, tool in enumerate(tools)
    ]


def _encode(encoder: tokenizers.Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    # The batch form releases the GIL.
    return list(encoder.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
