"""Check a request against the official SDK's own type for it, with no key to spare."""

from functools import cache

import jsonschema
from anthropic.types import MessageCreateParams
from openai.types.chat import CompletionCreateParams
from openai.types.responses import ResponseCreateParams
from pydantic import ConfigDict, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema


class _Closed(GenerateJsonSchema):
    def typed_dict_schema(self, schema):
        return {"additionalProperties": False} | super().typed_dict_schema(schema)

    def handle_invalid_for_json_schema(self, schema, error_info):
        return {"not": {}}  # a path or an open file, which JSON cannot hold


@cache
def _validator(kind):
    adapter = TypeAdapter(kind, config=ConfigDict(arbitrary_types_allowed=True))
    return jsonschema.Draft202012Validator(adapter.json_schema(schema_generator=_Closed))


def check_type(request):
    kind = MessageCreateParams if "system" in request else CompletionCreateParams
    _validator(ResponseCreateParams if "input" in request else kind).validate(request)
