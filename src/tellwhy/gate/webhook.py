"""Tell a webhook that a run waits. Whatever goes wrong here, the run is none the worse."""

import asyncio
import dataclasses
import html
import logging
from contextlib import suppress
from dataclasses import dataclass

from tellwhy.errors import TellwhyError, UsageError
from tellwhy.events.derived_reasons import reason_of
from tellwhy.events.kinds import WebhookSent
from tellwhy.events.pending import Approval, all_pending, commands, is_for_the_user
from tellwhy.events.state import RunState
from tellwhy.gate.recorder import Recorder
from tellwhy.storage.store import Store
from tellwhy.text.display import call_text, clip
from tellwhy.text.files import host_of
from tellwhy.text.json_text import Json, dumps, encodable
from tellwhy.text.language import _, preferred, speaking
from tellwhy.text.recorded import translated
from tellwhy.threads import backoff

_ATTEMPTS = 3
_SECONDS = 10  # for all of them
_SECTION = 3000  # characters, the most that Slack takes
_SLACK_HOSTS = ("hooks.slack.com", "hooks.slack-gov.com")


@dataclass(frozen=True, repr=False)
class Webhook:
    """Its address is a secret, so only the host is ever shown or recorded."""

    url: str
    host: str
    slack: bool

    @classmethod
    def at(cls, address: str) -> "Webhook":
        if isinstance(address, str):
            url = address.strip().removeprefix("slack:")
            if host := host_of(url):
                return cls(url, host, slack=url != address.strip() or host in _SLACK_HOSTS)
        raise UsageError("notify is a webhook's http(s) URL, or slack:URL for Slack's format.")


async def announce(webhook: Webhook, store: Store, state: RunState) -> None:
    """Post a wait for an operator once. If it was not delivered, the next resume tries again."""
    if state.announcement and state.announcement.delivered:
        return
    asked = [*all_pending(state)]
    new = [one for one in asked if not (is_for_the_user(one) or one.id in state.announced)]
    if not new:
        return
    told, error = [], None
    for approval in new:
        with speaking(_language()):
            message = _for_slack(approval) if webhook.slack else _plain(approval)
        if error := await _deliver(webhook.url, message):
            log = logging.getLogger("tellwhy")
            log.warning("%s was not told that run %s waits: %s.", webhook.host, state.id, error)
            break
        if len(asked) > 1:  # it may still wait once another has been answered
            told.append(approval.id)
    with suppress(TellwhyError):
        async with await Recorder.areopen(store, state.id) as recorder:
            if any(one in asked for one in all_pending(recorder.state)):
                sent = WebhookSent(
                    host=webhook.host, delivered=not error, approvals=told, error=error
                )
                recorder.record(len(state.steps), sent)
                await recorder.finish()
                state.apply(recorder.state.last)


async def _deliver(url: str, message: Json) -> str | None:
    """Post a message. Return what went wrong, in words that cannot hold the address."""
    import httpx2

    error, content = f"no answer in {_SECONDS} s", dumps(message).encode()
    with suppress(TimeoutError):
        async with asyncio.timeout(_SECONDS):
            for attempt in range(1, _ATTEMPTS + 1):
                wait = backoff(attempt)
                try:
                    async with httpx2.AsyncClient(timeout=None) as client:
                        headers = {"Content-Type": "application/json"}
                        response = await client.post(url, content=content, headers=headers)
                except Exception as problem:
                    error = type(problem).__name__
                else:
                    if response.is_success:
                        return None
                    error = f"HTTP {response.status_code}"
                    if response.status_code != 429 and response.status_code < 500:
                        break
                    with suppress(KeyError, ValueError):
                        wait = int(response.headers["Retry-After"])
                if attempt == _ATTEMPTS or wait > _SECONDS:
                    break
                await asyncio.sleep(wait)
    return error


def _language() -> str:
    with suppress(UsageError):
        return preferred()
    return "en"


def _plain(approval: Approval) -> Json:
    return {"event": "waiting", "text": _headline(approval), **dataclasses.asdict(approval)}


def _for_slack(approval: Approval) -> Json:
    reason = reason_of(approval.reason_parts) if approval.reason_parts else approval.reason
    details = [
        translated("rule|result", approval.cause),
        _("Request: {prompt}", prompt=clip(approval.prompt, 500)),
        _("The model's reason: {reason}", reason=clip(reason or _("none given"), 500)),
    ]
    if approval.tested and approval.tested["causes"]:
        details.append(
            _("Tested cause: {text}", text=clip(approval.tested["causes"][0]["text"], 500))
        )
    sections = [
        _headline(approval),
        call_text(approval.tool, approval.arguments, 500),
        "\n".join(details),
        "\n".join([f"tellwhy why {approval.run_id}", *commands(dataclasses.asdict(approval))]),
    ]
    blocks = [
        {"type": "section", "text": {"type": "plain_text", "text": _escaped(text), "emoji": False}}
        for text in sections
    ]
    return {"text": _escaped(sections[0]), "blocks": blocks}


def _headline(approval: Approval) -> str:
    if approval.kind == "approval":
        return _(
            "{agent} waits for approval to call {tool} ({id}).",
            agent=approval.agent,
            tool=approval.tool,
            id=approval.id,
        )
    if approval.kind == "question":
        return _("{agent} has a question ({id}).", agent=approval.agent, id=approval.id)
    return _(
        "{agent} needs to know whether {tool} took effect ({id}).",
        agent=approval.agent,
        tool=approval.tool,
        id=approval.id,
    )


def _escaped(text: str) -> str:
    """Escape and clip a text for Slack, where a model's <!channel> would notify everyone."""
    escaped = html.escape(encodable(text), quote=False)
    if len(escaped) <= _SECTION:
        return escaped
    kept = escaped[: _SECTION - 1]
    return (kept[: kept.rindex("&")] if "&" in kept[-4:] else kept) + "…"
