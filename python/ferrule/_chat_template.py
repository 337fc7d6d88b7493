"""Chat templates, which are Jinja programs that come with a model. They run in Jinja's sandbox, with the settings and
helpers that they were written for: those of the transformers package."""

import datetime
import functools
import json
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from ._errors import InvalidArgumentError, InvalidModelError


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks the assistant's words for training. Here it only renders what it encloses."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(message: object) -> NoReturn:
    raise InvalidArgumentError(f"the chat template refuses these messages: {message!r}")


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)  # Jinja's own escapes it for HTML
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    return sandbox.from_string(source)


def render(source: str, variables: Mapping[str, Any]) -> str:
    try:
        return _compile(source).render(variables)
    except InvalidArgumentError:
        raise
    except jinja2.TemplateSyntaxError as error:
        raise InvalidModelError(f"the chat template is malformed at line {error.lineno}: {error.message!r}") from None
    except jinja2.exceptions.SecurityError as error:
        raise InvalidModelError(f"the chat template tried something that the sandbox forbids: {error!r}") from None
    except Exception as error:  # a template can raise whatever Python's operators do
        raise InvalidModelError(f"the chat template failed on these messages: {error!r}") from error
