"""A loopback stand-in for hosted models. It answers in turn, and is as strict as the real ones."""

import base64
import json
import re
import struct
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_JSON = {"content-type": "application/json"}


class Loopback:
    """An HTTP server on a thread. A subclass says how to `answer`."""

    def __enter__(self):
        answer = self.answer

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                answer(self)

            do_POST = do_HEAD = do_GET

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


def respond(handler, status, headers, content, length=None):
    handler.send_response(status)
    for name, value in {"content-length": length or len(content), **headers}.items():
        handler.send_header(name, str(value))
    handler.end_headers()
    if handler.command != "HEAD":
        handler.wfile.write(content)


class Hook(Loopback):
    def __init__(self):
        self.statuses, self.received = [], []

    def answer(self, handler):
        self.received.append(json.loads(handler.rfile.read(int(handler.headers["content-length"]))))
        respond(handler, self.statuses.pop(0) if self.statuses else 200, {"retry-after": 0}, b"ok")


class Provider(Loopback):
    def __init__(self):
        self.replies, self.requests, self.headers, self.times, self.faults = [], [], [], [], []
        self.paths, self.loaded = [], []

    def will(self, *replies):
        self.replies += replies

    def __exit__(self, *_):
        super().__exit__()
        assert not self.faults

    def answer(self, handler):
        if handler.command == "GET":  # as Ollama is asked which models it has loaded
            loaded = json.dumps({"models": self.loaded}).encode()
            return respond(handler, 200 if self.loaded else 404, _JSON, loaded)
        request = json.loads(handler.rfile.read(int(handler.headers["content-length"])).decode())
        self.paths.append(handler.path)
        self.requests.append(request)
        self.headers.append(handler.headers)
        self.times.append(time.time())
        check, says, events = next(
            api for end, api in _APIS.items() if re.search(end, handler.path)
        )
        try:
            json.dumps(request, ensure_ascii=False).encode()  # no half of a surrogate pair
            check(request.get("messages") or request["input"])
        except Exception as fault:
            self.faults.append((repr(fault), request))
        reply = self.replies.pop(0) if self.replies else says("done")
        reply = reply(request) if callable(reply) else reply
        headers = _JSON | reply.get("headers", {})
        if "text" in reply:
            text = reply["text"]
        elif handler.path.endswith("-response-stream") and reply["status"] == 200:
            kind = {"content-type": "application/vnd.amazon.eventstream"}
            return respond(handler, 200, kind, b"".join(map(aws_event, events(reply["json"]))))
        elif request.get("stream") and reply["status"] == 200:
            text = sse(events(reply["json"]))["text"]
            headers["content-type"] = "text/event-stream"
        else:
            text = json.dumps(reply["json"])
        handler.close_connection |= "length" in reply  # which it then falls short of
        return respond(handler, reply["status"], headers, text.encode(), reply.get("length"))


def failure(status, text="It went wrong.", code=None, **headers):
    return {
        "status": status,
        "headers": {name.replace("_", "-"): value for name, value in headers.items()},
        "json": {"error": {"message": text, "code": code}},
    }


def sse(events):
    lines = (
        f"event: {event.get('type')}\n" * ("type" in event) + f"data: {json.dumps(event)}\n\n"
        for event in events
    )
    return {"status": 200, "headers": {"content-type": "text/event-stream"}, "text": "".join(lines)}


def aws_event(event):
    """Frame an event as Bedrock streams it."""
    names = {b":message-type": b"event", b":event-type": b"chunk"}
    headers = b"".join(
        bytes([len(name)]) + name + struct.pack(">BH", 7, len(value)) + value
        for name, value in names.items()
    )
    payload = json.dumps({"bytes": base64.b64encode(json.dumps(event).encode()).decode()}).encode()
    framed = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    framed += struct.pack(">I", zlib.crc32(framed)) + headers + payload
    return framed + struct.pack(">I", zlib.crc32(framed))


def pieces(text):
    return [text[at : at + 3] for at in range(0, len(text), 3)]


# Chat Completions


def chat(content=None, *calls, finish=None, **fields):
    said = {"role": "assistant", "content": content, **fields}
    if calls:
        said["tool_calls"] = list(calls)
    choice = {"message": said, "finish_reason": finish or ("tool_calls" if calls else "stop")}
    usage = {"prompt_tokens": 1000, "completion_tokens": 100}
    return {"status": 200, "json": {"choices": [choice], "usage": usage}}


def function(name, arguments, **fields):
    written = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {
        "id": "x",
        "type": "function",
        "function": {"name": name, "arguments": written},
        **fields,
    }


def delta(finish=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


def chat_chunks(reply):
    for choice in reply["choices"]:
        said = choice["message"]
        for key in ("reasoning_content", "content", "refusal"):
            value = said.get(key) or ""
            yield from (
                delta(**{key: p}) for p in (pieces(value) if isinstance(value, str) else [value])
            )
        for index, call in enumerate(said.get("tool_calls") or ()):
            name, written = call["function"]["name"], call["function"]["arguments"]
            yield delta(tool_calls=[call | {"index": index, "function": {"name": name}}])
            for piece in pieces(written) if isinstance(written, str) else [written]:
                yield delta(tool_calls=[{"index": index, "function": {"arguments": piece}}])
        yield delta(choice["finish_reason"])
    yield {"choices": [], "usage": reply["usage"]}


def check_chat(messages):
    seen, unanswered = set(), []
    for said in messages:
        if said["role"] == "tool":
            unanswered.remove(said["tool_call_id"])
            assert isinstance(said["content"], str)
            continue
        assert not unanswered, "a call has no result"
        assert said["content"] or said.get("tool_calls"), "an empty message"
        for call in said.get("tool_calls", ()):
            assert call["id"] and call["id"] not in seen, "an id is missing or repeated"
            assert re.fullmatch(r"[A-Za-z0-9_-]{1,64}", call["function"]["name"])
            assert isinstance(json.loads(call["function"]["arguments"]), dict)
            seen.add(call["id"])
            unanswered.append(call["id"])
    assert not unanswered, "a call has no result"


# Anthropic's Messages


def message(*blocks, stop=None, **usage):
    content = [{"type": "text", "text": b} if isinstance(b, str) else b for b in blocks]
    calling = any(block["type"] == "tool_use" for block in content)
    reply = {
        "type": "message",
        "role": "assistant",
        "content": content,
        "stop_reason": stop or ("tool_use" if calling else "end_turn"),
        "usage": {"input_tokens": 1000, "output_tokens": 100, **usage},
    }
    return {"status": 200, "json": reply}


def tool_use(name, arguments):
    return {"type": "tool_use", "id": "toolu_1", "name": name, "input": arguments}


def message_events(reply):
    start = reply | {
        "content": [],
        "stop_reason": None,
        "usage": reply["usage"] | {"output_tokens": 1},
    }
    yield {"type": "message_start", "message": start}
    for index, block in enumerate(reply["content"]):
        empty = {k: "" for k in ("text", "thinking", "signature") if k in block}
        deltas = [{"type": f"{k}_delta", k: piece} for k in empty for piece in pieces(block[k])]
        if "input" in block:
            empty = {"input": {}}
            written = pieces(json.dumps(block["input"]) if block["input"] else "")
            deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in written]
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        yield {"type": "ping"}
        yield from ({"type": "content_block_delta", "index": index, "delta": d} for d in deltas)
        yield {"type": "content_block_stop", "index": index}
    usage = {"output_tokens": reply["usage"]["output_tokens"], "input_tokens": None}
    yield {"type": "message_delta", "delta": {"stop_reason": reply["stop_reason"]}, "usage": usage}
    yield {"type": "message_stop"}


def check_messages(turns):
    unanswered = []
    for number, turn in enumerate(turns):
        assert turn["role"] == ("assistant" if number % 2 else "user")
        blocks = turn["content"]
        assert blocks and all(b["text"].strip() for b in blocks if b["type"] == "text")
        assert [b.get("tool_use_id") for b in blocks[: len(unanswered)]] == unanswered
        uses = [block for block in blocks if block["type"] == "tool_use"]
        assert all(isinstance(use["input"], dict) for use in uses)
        unanswered = [use["id"] for use in uses]
    assert not unanswered


# OpenAI's Responses


def response(*items, status="completed", cause=None, **usage):
    output = [output_message(one) if isinstance(one, str) else one for one in items]
    reply = {
        "status": status,
        "error": None,
        "incomplete_details": cause and {"reason": cause},
        "output": output,
        "usage": {"input_tokens": 1000, "output_tokens": 100, **usage},
    }
    return {"status": 200, "json": reply}


def output_message(text, **fields):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "id": "msg_1", "role": "assistant", "content": content, **fields}


def function_call(name, arguments, call_id="call_1"):
    written = json.dumps(arguments)
    item = {"type": "function_call", "id": f"fc_{call_id}", "call_id": call_id}
    return item | {"name": name, "arguments": written}


def reasoning(id):
    return {"type": "reasoning", "id": id, "summary": [], "encrypted_content": f"sealed {id}"}


def response_events(reply):
    yield {"type": "response.created", "response": {"status": "in_progress", "output": []}}
    for item in reply["output"]:
        yield {"type": "response.output_item.added", "item": {"type": item["type"]}}
        for part in item.get("content", ()):
            texts = pieces(part.get("text", ""))
            yield from ({"type": "response.output_text.delta", "delta": one} for one in texts)
        yield {"type": "response.output_item.done", "item": item}
    yield {"type": f"response.{reply['status']}", "response": reply | {"output": []}}


def check_input(items):
    seen, unanswered = set(), []
    for item, following in zip(items, [*items[1:], {}], strict=True):
        if item["type"] == "function_call":
            assert item["call_id"] not in seen, "an id is repeated"
            seen.add(item["call_id"])
            unanswered.append(item["call_id"])
        elif item["type"] == "function_call_output":
            unanswered.remove(item["call_id"])
        elif item["type"] == "reasoning":
            assert following.get("role") == "assistant" or following["type"] == "function_call"
    assert not unanswered, "a call has no result"


_APIS = {  # by path, each with how it checks, replies and streams
    "/chat/completions": (check_chat, chat, chat_chunks),
    "/responses": (check_input, response, response_events),
    "/v1/messages|/invoke|[rR]awPredict": (check_messages, message, message_events),
}


class Teller(Loopback):
    """Speaks OpenAI's APIs, and keeps no state, so that any process may ask it at any point.

    `scripts` has each request's steps, and a step is a list of calls. Its ids repeat in every turn.
    """

    def __init__(self, scripts):
        self.scripts, self.requests = scripts, []

    def answer(self, handler):
        request = json.loads(handler.rfile.read(int(handler.headers["content-length"])))
        self.requests.append(request)
        head = {"id": f"reply-{len(self.requests)}", "model": request["model"], "created": 1}
        if "input" in request:
            whole = json.dumps(self.response_to(request) | head | {"created_at": 1})
            return respond(handler, 200, _JSON, whole.encode())
        reply = self.reply_to(request)
        if not request.get("stream"):
            whole = json.dumps(reply | head | {"object": "chat.completion"})
            return respond(handler, 200, _JSON, whole.encode())
        chunks = [delta(role="assistant"), *chat_chunks(reply)]
        events = sse(one | head | {"object": "chat.completion.chunk"} for one in chunks)
        return respond(handler, 200, events["headers"], events["text"].encode())

    def reply_to(self, request):
        made = [
            function(*one, id=id) for id, one in self.calls(request["messages"], "tool_call_id")
        ]
        reply = chat(None if made else "That is all.", *made)["json"]
        reply["choices"][0]["index"], reply["usage"]["total_tokens"] = 0, 1100
        return reply

    def response_to(self, request):
        made = [function_call(*one, id) for id, one in self.calls(request["input"], "call_id")]
        return response(*made or ["That is all."], total_tokens=1100)["json"]

    def calls(self, messages, id_key):
        at = max(at for at, one in enumerate(messages) if one.get("role") == "user")
        step = len({one[id_key].split("_")[1] for one in messages[at:] if id_key in one})
        calls = (self.scripts[messages[at]["content"]][step:] or [[]])[0]
        return [(f"call_{step}_{number}", one) for number, one in enumerate(calls)]

    @property
    def results(self):
        """What it was last told of its calls."""
        return [one["content"] for one in self.requests[-1]["messages"] if one["role"] == "tool"]
