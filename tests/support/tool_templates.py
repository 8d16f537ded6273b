"""Short chat templates that take and write tools as each family's published one does."""

# ruff: noqa: RUF001  # DeepSeek's markers have full-width bars.

from tokenizers import AddedToken
from transformers import AutoTokenizer

from support import checkpoints

LLAMA = """\
{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}\
{% for m in messages %}<|im_start|>{{ m.role }}:{% if m.tool_calls %}\
{% if m.tool_calls[1:] %}{{ raise_exception('One call at a time') }}{% endif %}\
{% set f = m.tool_calls[0].function %}{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}\
{% else %}{{ m.content }}{% endif %}<|im_end|>{% endfor %}<|im_start|>assistant:"""

QWEN = """\
{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}\
{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}{% for c in m.tool_calls %}\
{{ '\\n' }}<tool_call>
{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>{% endfor %}<|im_start|>assistant:"""

PHI = """\
{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}\
{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}<|im_end|>{% endfor %}<|im_start|>assistant:"""

DEEPSEEK = """\
{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}{% if m.tool_calls %}<｜tool▁calls▁begin｜>\
{% for c in m.tool_calls %}{{ '' if loop.first else '\\n' }}\
<｜tool▁call▁begin｜>{{ c.type }}<｜tool▁sep｜>{{ c.function.name }}
```json
{{ '' + c.function.arguments }}
```<｜tool▁call▁end｜>{% endfor %}<｜tool▁calls▁end｜>{% endif %}\
<|im_end|>{% endfor %}<|im_start|>assistant:"""

DEEPSEEK_MARKERS = [
    f"<｜tool▁{name}｜>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")
]

# The template, and the tokens that the tokenizer adds without calling them special.
FAMILIES = {
    "llama": (LLAMA, []),
    "qwen": (QWEN, ["<tool_call>", "</tool_call>"]),
    "phi": (PHI, ["<|tool|>", "<|/tool|>", "<|tool_call|>", "<|/tool_call|>"]),
    "deepseek": (DEEPSEEK, DEEPSEEK_MARKERS),
    "described": (checkpoints.TEMPLATE, []),
}


def write_tool_model(folder, family):
    checkpoints.write_model(folder, vocab_size=320)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template, added = FAMILIES[family]
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in added])
    tokenizer.add_tokens(["<|python_tag|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return str(folder)
