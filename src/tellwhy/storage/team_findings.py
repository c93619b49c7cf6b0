"""What was found in the runs that worked for a run, at any depth. A fork works for nobody."""

from collections import defaultdict
from typing import NamedTuple

from tellwhy.storage.store import Store

_WORKS = "child.is_child + child.imported > 0"
# The runs that have a finding below them. Its first part is spelt as the index flagged_children.
ABOVE_FINDINGS = f"""WITH RECURSIVE above (id) AS (
    SELECT parent_id FROM summaries child
    WHERE parent_id IS NOT NULL AND findings != '' AND {_WORKS}
    UNION SELECT child.parent_id FROM above JOIN summaries child ON child.id = above.id
    WHERE child.parent_id IS NOT NULL AND {_WORKS}) SELECT id FROM above"""
_BELOW = f"""WITH RECURSIVE below (top, first, id, findings, fault_step, recorded_at) AS (
    SELECT parent_id, id, id, findings, fault_step, recorded_at FROM summaries child
    WHERE parent_id IN ({{}}) AND {_WORKS}
    UNION SELECT top, first, child.id, child.findings, child.fault_step, child.recorded_at
    FROM below JOIN summaries child ON child.parent_id = below.id WHERE {_WORKS})
    SELECT top, findings, id, fault_step, (SELECT json_extract(facts, '$.parent_step') FROM events
        WHERE run_id = first AND seq = 1)
    FROM below WHERE findings != '' ORDER BY recorded_at"""


class Flagged(NamedTuple):
    findings: str  # their kinds, with spaces between
    id: str
    fault_step: int
    top_step: int | None  # of the run above, that led to it. An import does not say


def below(store: Store, ids: list[str]) -> dict[str, list[Flagged]]:
    """Return, for each of these runs that has any, the runs below it that have a finding."""
    found = defaultdict(list)
    for top, *flagged in store.select(_BELOW.format(", ".join("?" * len(ids))), *ids):
        found[top].append(Flagged(*flagged))
    return found
