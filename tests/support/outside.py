"""Loopback stand-ins for Open-Meteo and a mail server."""

import json
import socket
from contextlib import contextmanager
from datetime import datetime, timedelta
from email import message_from_bytes, policy
from urllib.parse import parse_qsl, urlsplit
from zoneinfo import ZoneInfo

from aiosmtpd.controller import Controller

from support.provider import Loopback, respond


def place(names, country, latitude, timezone, **more):
    return names, {
        "country": country,
        "latitude": latitude,
        "longitude": 0.5,
        "timezone": timezone,
        **more,
    }


PLACES = [
    place(["北京"], "中国", 30.7, "Asia/Shanghai", admin1="重庆市"),
    place(["北京", "Beijing"], "中国", 39.9, "Asia/Shanghai", population=18_960_744),
    place(["Paris"], "France", 48.9, "Europe/Paris", population=2_138_551),
    place(["Paris"], "United States", 33.7, "America/Chicago", admin1="Texas"),
    place(["Kiritimati"], "Kiribati", 1.9, "Pacific/Kiritimati"),
    place(["Pago Pago"], "American Samoa", -14.3, "Pacific/Pago_Pago"),
]


class OpenMeteo(Loopback):
    """A day's high is its distance from today, so an answer shows which day was taken."""

    def __init__(self):
        self.asked = []

    def answer(self, handler):
        url = urlsplit(handler.path)
        self.asked.append(query := dict(parse_qsl(url.query)))
        reply = {"/v1/search": self.search, "/v1/forecast": self.forecast}[url.path](query)
        respond(handler, 200, {"content-type": "application/json"}, json.dumps(reply).encode())

    def search(self, query):
        wanted = query["name"].lower()
        found = [{"name": n, **one} for names, one in PLACES for n in names if n.lower() == wanted]
        return {"results": found} if found else {}

    def forecast(self, query):
        today, days = datetime.now(ZoneInfo(query["timezone"])).date(), range(16)
        daily = {
            "time": [str(today + timedelta(day)) for day in days],
            "weather_code": [63 if day % 2 else 0 for day in days],
            "temperature_2m_max": [float(day) for day in days],
            "temperature_2m_min": [day - 8.0 for day in days],
            "precipitation_probability_max": [80 if day % 2 else None for day in days],
            "wind_speed_10m_max": [12.5] * 16,
        }
        return {"daily": {key: daily[key] for key in ["time", *query["daily"].split(",")]}}


class Mailbox(list):
    """Each mail's recipients, and the mail."""

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address.startswith("gone"):
            return "550 No such user"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        self.append(
            (envelope.rcpt_tos, message_from_bytes(envelope.content, policy=policy.default))
        )
        return "250 OK"


@contextmanager
def mail_server():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    controller = Controller(mailbox := Mailbox(), hostname="127.0.0.1", port=port)
    controller.start()
    try:
        yield f"smtp://127.0.0.1:{port}", mailbox
    finally:
        controller.stop()
