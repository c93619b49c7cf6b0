"""Answer "北京明天天气怎么样", or the same in English, from Open-Meteo.

`TELLWHY_OPEN_METEO` names a server of your own to ask instead.
"""

import os
import re
from datetime import date, datetime
from typing import Any
from zoneinfo import ZoneInfo

import httpx2

from tellwhy import Agent, ToolError, tool
from tellwhy.examples.weather.days import read_day

DAILY = {
    "weather_code": "sky",
    "temperature_2m_min": "low_celsius",
    "temperature_2m_max": "high_celsius",
    "precipitation_probability_max": "rain_percent",
    "wind_speed_10m_max": "wind_kmh",
}
SKIES = {  # each holds from its WMO code up to the next
    **{0: "clear", 1: "mainly clear", 2: "partly cloudy", 3: "overcast", 45: "fog", 51: "drizzle"},
    **{56: "freezing drizzle", 61: "rain", 66: "freezing rain", 71: "snow", 80: "rain showers"},
    **{85: "snow showers", 95: "thunderstorm"},
}


def ask(service: str, path: str, **query: str | float) -> Any:
    server = os.environ.get("TELLWHY_OPEN_METEO") or f"https://{service}.open-meteo.com"
    response = httpx2.get(server.rstrip("/") + path, params=query, timeout=10)
    if not response.is_success:
        passing = response.status_code == 429 or response.is_server_error
        problem = f"Open-Meteo answered {response.status_code}: {response.text[:200]}"
        raise ToolError(problem, retryable=passing)
    return response.json()


def find(place: str) -> dict[str, Any]:
    """The largest of that name, since a search may rank a village above the capital."""
    name, *regions = (part.strip().casefold() for part in re.split("[,，]", place))
    language = "zh" if re.search("[\u4e00-\u9fff]", name) else "en"
    for spelling in dict.fromkeys([name, name.removesuffix("市")]):
        found = ask("geocoding-api", "/v1/search", name=spelling, language=language)
        places = [one for one in found.get("results", ()) if "timezone" in one]
        places = [one for one in places if all(within(one, region) for region in regions)]
        alike = [one for one in places if one["name"].casefold().removesuffix("市") == spelling]
        if places:
            return dict(max(alike or places, key=lambda one: one.get("population", 0)))
    raise ToolError(f"No place is called {place}. Try the city's name alone.")


def within(place: dict[str, Any], region: str) -> bool:
    names = (place.get(key, "").casefold() for key in ("admin1", "country", "country_code"))
    return any(name.startswith(region) for name in names)


def label(place: dict[str, Any]) -> str:
    names = (place.get(key) for key in ("name", "admin1", "country"))
    return ", ".join(dict.fromkeys(filter(None, names)))


@tool(effect="read", retries=2, failure_modes=["no such place", "not a day"])
def resolve_date(place: str, phrase: str) -> dict[str, str]:
    """Turn a day such as 明天, 下周一 or next Friday into a date, by the clock of a place.

    Args:
        place: The city, as the user wrote it.
        phrase: The words that name the day.
    """
    zone = find(place)["timezone"]
    day, other = read_day(phrase, datetime.now(ZoneInfo(zone)).date())
    doubt = {"note": f"Some would mean {other}. Say which date you took."} if other else {}
    return {"date": day.isoformat(), "weekday": f"{day:%A}", "timezone": zone, **doubt}


@tool(effect="read", retries=2, failure_modes=["no such place", "no forecast for that day"])
def get_forecast(place: str, day: date) -> dict[str, Any]:
    """The weather in a place on a date, up to 15 days ahead.

    Args:
        place: The city, as the user wrote it.
        day: The date that resolve_date gave.
    """
    found = find(place)
    where = {key: found[key] for key in ("latitude", "longitude", "timezone")}
    daily = ask("api", "/v1/forecast", **where, daily=",".join(DAILY), forecast_days=16)["daily"]
    if day.isoformat() not in (days := daily["time"]):
        raise ToolError(f"There is no forecast for {day}, only for {days[0]} to {days[-1]}.")
    at = days.index(day.isoformat())
    weather = {ours: daily[name][at] for name, ours in DAILY.items() if name in daily}
    if (code := weather.get("sky")) is not None:
        weather["sky"] = SKIES[max(first for first in SKIES if first <= code)]
    return {"place": label(found), "date": day.isoformat(), **weather, "source": "Open-Meteo"}


agent = Agent(
    name="weather",
    instructions=(
        "You tell the weather. Get the date from resolve_date, then call get_forecast. "
        "Answer in the user's language, and name the place and the date that you found."
    ),
    tools=[resolve_date, get_forecast],
)
