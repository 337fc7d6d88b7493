"""Tokenizers and chat templates for the tiny decoders, in the files that published models have."""

import json

import decoders
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from tokenizers import decoders as detokenizers

SPECIAL = ["<pad>", "<s>", "</s>"]  # 0, 1 and 2, as the tiny decoders' configuration has them
VOCABULARY = len(SPECIAL) + 256
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}assistant: "

# It uses what published templates do. tests/models checks that transformers renders the same texts from it.
TEMPLATE_WITH_EVERYTHING = """\
{{- bos_token }}
{% set state = namespace(turns=0) %}
{% if tools is not none %}
    {% for tool in tools %}
{{ tool | tojson }} {{ tool | tojson(indent=1, sort_keys=true) }}
    {% endfor %}
{% endif %}
{% for message in messages %}
    {% if message.role == 'skip' %}{% continue %}{% elif message.role == 'end' %}{% break %}{% endif %}
    {% if message.role not in ['system', 'user', 'assistant'] %}{{ raise_exception('unknown role') }}{% endif %}
    {% set state.turns = state.turns + 1 %}
    {% if message.role == 'assistant' %}
        {% generation %}[{{ message.content.split('</think>')[-1] | trim }}]{{ eos_token }}{% endgeneration %}
    {% else %}
{{ message['role'] | upper }} {{ message['content'] }}
    {% endif %}
{% endfor %}
{{ state.turns }} turns, a year of {{ strftime_now('%Y') | length }} digits
{%- if add_generation_prompt %}, go
{%- if enable_thinking is defined and not enable_thinking %} at once{% endif %}{% endif %}
"""


def chat(**texts):
    return [{"role": role, "content": text} for role, text in texts.items()]


TEMPLATE_CASES = [
    (chat(user="<b>Hi</b> {{ 1 }}"), {}, "<s>\nUSER <b>Hi</b> {{ 1 }}\n1 turns, a year of 4 digits, go"),
    (
        chat(system="Be brief.", skip="", user="Hi", assistant="hm</think> Yes ", end="", unknown=""),
        {"add_generation_prompt": False},
        "<s>\nSYSTEM Be brief.\nUSER Hi\n[Yes]</s>3 turns, a year of 4 digits",
    ),
    (
        chat(user="Hi"),
        {"tools": [{"name": "é<", "a": 1}], "enable_thinking": False},
        '<s>\n{"name": "é<", "a": 1} {\n "a": 1,\n "name": "é<"\n}\nUSER Hi\n1 turns, a year of 4 digits, go at once',
    ),
]


def tokens_of(data):
    """Both kinds of tokenizer give byte b the token b + 3."""
    return [len(SPECIAL) + byte for byte in (data.encode() if isinstance(data, str) else data)]


def text_of(tokens):
    return bytes(token - len(SPECIAL) for token in tokens if token >= len(SPECIAL)).decode(errors="replace")


def _byte_level():
    """As GPT-2's, which spells each byte as a printable character: itself, or the next free one from 256 on."""
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    stand_ins = iter(sorted(each for each in alphabet if ord(each) >= 256))
    words = SPECIAL + [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
    tokenizer = Tokenizer(models.BPE({word: token for token, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = detokenizers.ByteLevel()
    return tokenizer


def _sentencepiece():
    """As Llama 2's, which falls back on bytes, and puts a space before a text that decoding takes off again."""
    words = SPECIAL + [chr(byte).replace(" ", "▁") if 32 <= byte < 127 else f"<0x{byte:02X}>" for byte in range(256)]
    words += [f"<0x{byte:02X}>" for byte in range(32, 127)]
    tokenizer = Tokenizer(models.BPE({word: token for token, word in enumerate(words)}, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [detokenizers.Replace("▁", " "), detokenizers.ByteFallback(), detokenizers.Fuse()]
    tokenizer.decoder = detokenizers.Sequence([*steps, detokenizers.Strip(" ", 1, 0)])
    return tokenizer


def save_tokenizer(folder, kind="byte_level", **settings):
    """It puts <s> before a text. The keywords go in tokenizer_config.json."""
    tokenizer = {"byte_level": _byte_level, "sentencepiece": _sentencepiece}[kind]()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def save_model(folder, form="genai", **sizes):
    """Writes a decoder and its tokenizer, and returns the decoder. `form` may also be "encoder_decoder"."""
    sizes["vocabulary"] = VOCABULARY
    model = decoders.encoder_decoder(True, **sizes) if form == "encoder_decoder" else decoders.decoder(form, **sizes)
    save_tokenizer(model.save(folder))
    return model
