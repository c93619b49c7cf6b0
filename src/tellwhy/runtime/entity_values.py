"""Read from a run's calls what is known of the things that they name, and what was tried."""

from collections.abc import Iterator, Sequence
from itertools import islice

from tellwhy.events.state import RunState
from tellwhy.events.steps import Call
from tellwhy.findings.error_results import failure_of
from tellwhy.findings.quote import quoted_with_result
from tellwhy.findings.tool_verbs import only_reads
from tellwhy.memory.entities import Value
from tellwhy.provenance import identifiers
from tellwhy.provenance.running_text import running_text
from tellwhy.text.json_repair import as_data
from tellwhy.text.json_text import flatten

_MOST_ENTITIES = 4  # of a call
_MOST_FIELDS = 16  # of a record
_MOST_LOOKUPS = 10
_LONGEST = 120  # characters of a value


def of_attempt(run: RunState, call: Call) -> Iterator[Value]:
    """Yield a call as tried, for what it names and for what the request does."""
    named = dict.fromkeys([*_named_by(call), *identifiers.in_text(run.start.prompt[:2000])])
    for entity in islice(named, _MOST_ENTITIES):
        yield Value(entity, "tried", quoted_with_result(call), adds=True)


def of_lookups(run: RunState, calls: Sequence[Call]) -> Iterator[Value]:
    """Yield the fields of each record that was looked up by one identifier. A note is no field."""
    lookups = (one for one in calls if one.result and only_reads(one) and not failure_of(one))
    for call in [*lookups][-_MOST_LOOKUPS:]:
        assert call.result
        record, named = as_data(call.result.value), _named_by(call)
        if len(named) != 1 or not isinstance(record, dict):
            continue
        fields = ((path, str(value)) for path, value in flatten(record) if value not in (None, ""))
        for path, text in islice(fields, _MOST_FIELDS):
            if text != named[0] and len(text) <= _LONGEST and not running_text(path, text):
                yield Value(named[0], path, text, trust="medium", step=call.step)


def _named_by(call: Call) -> list[str]:
    found = (
        str(one) for path, one in flatten(call.arguments) if identifiers.is_identifier(path, one)
    )
    return [*dict.fromkeys(found)]
