"""The customer's side: a login, a streamed chat, and confirming a call.

python -m tellwhy.examples.support   # this application
tellwhy serve support                # the supervisor's inbox, which carries approved runs on
"""

import json
from collections.abc import AsyncIterable, AsyncIterator
from pathlib import Path
from typing import Annotated, Any

from fastapi import Body, Cookie, Depends, FastAPI, HTTPException, Response
from fastapi.responses import FileResponse, StreamingResponse

from tellwhy import Agent, Event, Journal, Run, TellwhyError
from tellwhy.examples.support.store import Shop

Text = Annotated[str, Body(embed=True, min_length=1, max_length=4000)]


def application(agent: Agent, shop: Shop) -> FastAPI:
    app, journal = FastAPI(), Journal()

    def logged_in(session: Annotated[str, Cookie()] = "") -> str:
        if not (customer := shop.customer_of(session)):
            raise HTTPException(401, "Log in first.")
        return customer

    def turns(customer: Annotated[str, Depends(logged_in)]) -> list[Run]:
        return journal.runs(conversation=f"chat of {customer}")[::-1]

    @app.get("/")
    def page() -> FileResponse:
        return FileResponse(Path(__file__).with_name("chat.html"))

    @app.post("/login")
    def log_in(customer: Text, password: Text, response: Response) -> None:
        if not (token := shop.log_in(customer, password)):
            raise HTTPException(401, "Wrong name or password.")
        response.set_cookie("session", token, httponly=True, samesite="strict")

    @app.get("/messages")
    def messages(runs: Annotated[list[Run], Depends(turns)]) -> list[dict[str, Any]]:
        return [*map(shown, runs)]

    @app.post("/messages")
    def send(
        text: Text,
        customer: Annotated[str, Depends(logged_in)],
        runs: Annotated[list[Run], Depends(turns)],
    ) -> StreamingResponse:
        if runs and shown(runs[-1])["confirm"]:  # words in place of a yes decline the call
            return streamed(agent.stream_resume(runs[-1].id, reply=text, detach=True))
        user, conversation = {"id": customer}, f"chat of {customer}"
        return streamed(agent.stream(text, user=user, conversation=conversation, detach=True))

    @app.post("/confirmations/{id}")
    def confirm(
        id: str,
        yes: Annotated[bool, Body(embed=True)],
        customer: Annotated[str, Depends(logged_in)],
        runs: Annotated[list[Run], Depends(turns)],
    ) -> StreamingResponse:
        # Only their own, and never what a supervisor was asked.
        if not any((shown(run)["confirm"] or {}).get("id") == id for run in runs):
            raise HTTPException(404, "There is nothing to confirm.")
        try:
            run = (journal.approve if yes else journal.deny)(id, by=customer)
        except TellwhyError:  # a second click has just beaten this one
            raise HTTPException(409, "That has been answered.") from None
        return streamed(agent.stream_resume(run.id, detach=True))

    return app


def shown(run: Run) -> dict[str, Any]:
    """Return what a customer may see of a turn: no result, no rule and no note."""
    said = [
        {"role": one["role"], "text": one["content"]}
        for one in run.messages
        if one["role"] != "tool" and one["content"]
    ]
    confirm, asked = None, run.approval
    if asked and asked.kind == "confirmation":
        confirm = {"id": asked.id, "tool": asked.tool, "arguments": asked.arguments}
    return {"status": run.status, "said": said, "confirm": confirm}


def streamed(events: AsyncIterable[Event]) -> StreamingResponse:
    """Send a reply's text as JSON lines. With `detach`, a dropped client cancels nothing."""

    async def lines() -> AsyncIterator[str]:
        try:
            async for event in events:
                if event.text:
                    yield json.dumps({"text": event.text}) + "\n"
        except TellwhyError:  # most likely, their last message is still being answered
            yield json.dumps({"error": "Please try again in a moment."}) + "\n"

    return StreamingResponse(lines(), media_type="application/x-ndjson")
