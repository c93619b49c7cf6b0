"""What the list of failures says of each run."""

import json

from tellwhy.storage.store import Store
from tellwhy.text.display import clip
from tellwhy.text.json_text import Json

_JUDGEMENTS = "SELECT step, good, judged_by, note FROM feedback WHERE run_id = ? ORDER BY judged_at"
_FINDINGS = "SELECT message, evidence FROM findings WHERE run_id = ? AND step = ?"


def what_is_wrong(store: Store, run: Json) -> Json:
    """Return the `fault` at a run's `fault_step`, and the `notes` of those who judged it bad."""
    run = run.get("fault_below", run)
    latest = {row["step"]: dict(row) for row in store.select(_JUDGEMENTS, run["id"])}
    notes = [one for one in latest.values() if not one["good"] and one["note"]]
    cause = store.select("SELECT cause FROM runs WHERE id = ?", run["id"])[0][0]
    # A finding that only quotes the run's cause says less than that does.
    found = (
        message
        for message, evidence in store.select(_FINDINGS, run["id"], run["fault_step"])
        if evidence and json.loads(evidence) != [clip(cause or "", 240)]
    )
    return {"fault": next(found, cause), "notes": notes}
