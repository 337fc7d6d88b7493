"""Text in and out of a Generator: a model's tokenizer, its chat template, and a chat that keeps its cache.

>>> chat = Chat(ferrule.Generator("folder"))
>>> for piece in chat.reply("Why is the sky blue?"):
...     print(piece, end="", flush=True)
"""

import json
import os
import re
import reprlib
from collections import abc
from pathlib import Path
from typing import Any, Unpack

from ._errors import FileError, InvalidArgumentError, InvalidModelError, UnsupportedError
from ._generator import Generator, TokenSequence
from ._tokens import Sampling, Tokens, token_array

try:
    import tokenizers

    from . import _chat_template
except ModuleNotFoundError as error:
    _message = f"working with text needs the package {error.name}: pip install 'ferrule[generate]'"
    raise ModuleNotFoundError(_message, name=error.name) from None

__all__ = ["Chat", "Tokenizer", "printable"]

Message = abc.Mapping[str, Any]  # {"role": "user", "content": "Hello"}

_TOKEN_LIMIT = 2**32  # the tokenizers package has 32-bit tokens
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # what decoding makes of the first bytes of a character
# C0 but for tab and line feed, DEL, C1, and the characters that reorder the text after them.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """The text with control characters as escapes such as \\u001b, so that it cannot drive a terminal."""
    return _CONTROL.sub(lambda found: "\\r" if found[0] == "\r" else f"\\u{ord(found[0]):04x}", text)


def _read(path: Path) -> str | None:
    try:
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        return None
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InvalidModelError(f"{path} is not UTF-8 text (at byte {error.start}); save it as that") from None


def _malformed(path: Path, text: str, cause: object) -> InvalidModelError:
    if text.startswith("version https://git-lfs"):
        return InvalidModelError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
    return InvalidModelError(f"{path} is malformed: {printable(str(cause))}")


def _read_settings(path: Path) -> dict[str, Any]:
    if (text := _read(path)) is None:
        return {}
    try:
        settings = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _malformed(path, text, error) from None
    if not isinstance(settings, dict):
        raise _malformed(path, text, "expected a JSON object")
    return settings


def _load_tokenizer(text: str) -> Any:
    """Without the truncation and padding that a file may have kept from training, which would change a prompt.

    pip gives version 1 of the tokenizers package, unless transformers is installed, which holds it below that.
    """
    tokenizer = tokenizers.Tokenizer.from_str(text)
    if tokenizers.__version__.startswith("0."):
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer
    tokenizer.truncation = tokenizer.padding = None
    return tokenizer.compile()


def _special_tokens(settings: abc.Mapping[str, Any]) -> dict[str, str]:
    """A token is written as its text, or as an object that has the text under "content"."""
    named = {name: value for name, value in settings.items() if name.endswith("_token")}
    texts = {name: value.get("content") if isinstance(value, dict) else value for name, value in named.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _chat_templates(folder: Path, settings: abc.Mapping[str, Any]) -> dict[str, str]:
    """By name. Most models have only "default", and some have another for "tool_use"."""
    if (source := _read(folder / "chat_template.jinja")) is not None:
        others = (folder / "additional_chat_templates").glob("*.jinja")
        return {path.stem: _read(path) or "" for path in others} | {"default": source}
    found = settings.get("chat_template") or _read_settings(folder / "chat_template.json").get("chat_template") or []
    entries = found if isinstance(found, list) else [{"name": "default", "template": found}]
    for entry in entries:
        if not isinstance(entry, dict) or not all(isinstance(entry.get(key), str) for key in ("name", "template")):
            raise InvalidModelError(f"the chat_template in {folder} is neither text nor a list of named templates")
    return {entry["name"]: entry["template"] for entry in entries}


class Tokenizer:
    """The tokenizer.json of a folder, with the special tokens and the chat template that the files beside it give."""

    folder: Path
    special_tokens: dict[str, str]  # {"eos_token": "</s>", ...}
    chat_template: str | None  # which may be replaced

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        path = self.folder / "tokenizer.json"
        if (text := _read(path)) is None:
            raise FileError(f"there is no {path}; copy it and tokenizer_config.json from the model that was exported")
        try:
            self._tokenizer = _load_tokenizer(text)
        except Exception as error:  # it has no class of its own
            raise _malformed(path, text, error) from None
        settings = _read_settings(self.folder / "tokenizer_config.json")
        self.special_tokens = _special_tokens(settings)
        if "added_tokens_decoder" not in settings:  # the older layout, in which this file has the last word
            self.special_tokens |= _special_tokens(_read_settings(self.folder / "special_tokens_map.json"))
        templates = _chat_templates(self.folder, settings)
        self.chat_template, self._tool_template = templates.get("default"), templates.get("tool_use")

    def token_id(self, token: str) -> int | None:
        """The number of one token, such as "<|en|>", or None if the vocabulary lacks it."""
        number: int | None = self._tokenizer.token_to_id(token)
        return number

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """`add_special_tokens` adds those that the model expects around a text, such as one that begins it."""
        if not isinstance(text, str):
            raise InvalidArgumentError(f"expected text, not {reprlib.repr(text)}")
        if broken := re.search("[\ud800-\udfff]", text):
            raise InvalidArgumentError(f"the text is not valid Unicode at character {broken.start()}; is it UTF-8?")
        try:
            return list(map(int, self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids))
        except Exception as error:
            raise InvalidModelError(f"the tokenizer cannot encode this text: {printable(str(error))}") from None

    def decode(self, token_ids: Tokens, *, skip_special_tokens: bool = True) -> str:
        return str(self._tokenizer.decode(token_array(token_ids, _TOKEN_LIMIT).tolist(), skip_special_tokens))

    def stream(
        self, token_ids: abc.Iterable[int], *, after: Tokens = (), skip_special_tokens: bool = True
    ) -> abc.Iterator[str]:
        """Yields the text of tokens as they come, in whole characters, though one may span several tokens.

        `after` is a prompt that they continue, since some tokenizers drop a space that starts a text.
        """

        def decode(tokens: list[int]) -> str:
            return self.decode(tokens, skip_special_tokens=skip_special_tokens)

        # The tokenizers package has a DecodeStream, but it raises on some bytes that are not UTF-8, which a model is
        # free to choose, and it never gives up what it holds back at the end.
        def new_text() -> str:
            before, whole = decode(shown), decode(shown + waiting)
            return whole[len(before) :] if whole.startswith(before) else decode(waiting)

        shown, waiting = token_array(after, _TOKEN_LIMIT).tolist(), []
        for token in token_ids:
            waiting.append(token)
            if (piece := new_text()) and not piece.endswith(_UNFINISHED):
                yield piece
                shown, waiting = waiting, []
        if piece := new_text():
            yield piece

    def render_chat(
        self, messages: abc.Iterable[Message], *, add_generation_prompt: bool = True, **variables: Any
    ) -> str:
        """The messages as the model was trained to read them. Keywords such as `tools` go to the template."""
        source = (variables.get("tools") is not None and self._tool_template) or self.chat_template
        if not source:
            raise UnsupportedError(f"{self.folder} has no chat template, so the model can only continue plain text")
        listed = list(messages) if isinstance(messages, abc.Iterable) else []
        if not listed or not all(isinstance(each, abc.Mapping) and "role" in each for each in listed):
            raise InvalidArgumentError(
                f"a chat is a list of dicts with a 'role' and a 'content', not {reprlib.repr(messages)}"
            )
        given = {"messages": listed, "add_generation_prompt": add_generation_prompt, **variables}
        return _chat_template.render(source, {"tools": None, "documents": None, **self.special_tokens, **given})

    def encode_chat(
        self, messages: abc.Iterable[Message], *, add_generation_prompt: bool = True, **variables: Any
    ) -> list[int]:
        """The tokens of `render_chat`. The template has written the special ones, so none is added."""
        text = self.render_chat(messages, add_generation_prompt=add_generation_prompt, **variables)
        return self.encode(text, add_special_tokens=False)

    def stop_tokens(self, generator: Generator) -> list[int]:
        """The generator's, and the tokenizer's own end of text, which a model's configuration may leave out."""
        end = self.token_id(self.special_tokens["eos_token"]) if "eos_token" in self.special_tokens else None
        tokens = dict.fromkeys([*generator.stop_tokens, end])
        return [token for token in tokens if token is not None and 0 <= token < generator.vocabulary_size]


class Chat:
    """A conversation. It keeps its cache between turns, so the model reads only what is new.

    `messages` may be edited between turns. Keywords such as `tools` go to the chat template.
    """

    tokenizer: Tokenizer
    messages: list[dict[str, Any]]
    sequence: TokenSequence

    def __init__(
        self, generator: Generator, tokenizer: Tokenizer | None = None, *, system: str | None = None, **variables: Any
    ) -> None:
        if not isinstance(generator, Generator):
            raise InvalidArgumentError(f"a chat takes a ferrule.Generator, not {type(generator).__name__}")
        self.tokenizer = tokenizer or Tokenizer(generator.folder)
        self.messages = [] if system is None else [{"role": "system", "content": system}]
        self.sequence = generator.start()
        self._variables = variables
        self._turn = 0

    def reply(self, text: str, max_new_tokens: int | None = None, **sampling: Unpack[Sampling]) -> abc.Iterator[str]:
        """Has the model read the user's message, and returns the pieces of its answer, each made as it is taken.

        `messages` gains both. An answer that is left unfinished stays there as far as it got.
        """
        if not isinstance(text, str):
            raise InvalidArgumentError(f"a message is text, not {reprlib.repr(text)}")
        self.sequence.clear_cancel()  # it was meant for an answer that had ended already
        question, answer = {"role": "user", "content": text}, {"role": "assistant", "content": ""}
        stop_tokens = self.tokenizer.stop_tokens(self.sequence.generator)
        tokens = self.sequence.generate(max_new_tokens, stop_tokens=stop_tokens, **sampling)
        prompt = self.tokenizer.encode_chat([*self.messages, question], **self._variables)
        self._turn += 1
        self._read(prompt)
        self.messages += question, answer
        return self._record(self.tokenizer.stream(tokens), answer, self._turn)

    def _read(self, prompt: list[int]) -> None:
        """A template may rewrite earlier turns, as `messages` may have been, so the cache is kept while it agrees."""
        pairs = list(zip(self.sequence.tokens, prompt, strict=False))
        kept = next((place for place, (old, new) in enumerate(pairs) if old != new), len(pairs))
        self.sequence.rewind(kept)
        self.sequence.append(prompt[kept:])

    def _record(self, pieces: abc.Iterator[str], answer: dict[str, str], turn: int) -> abc.Iterator[str]:
        while turn == self._turn and (piece := next(pieces, None)):  # a later reply has taken the sequence over
            answer["content"] += piece
            yield piece
