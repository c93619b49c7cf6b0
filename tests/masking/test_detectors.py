"""What counts as a secret or as personal data, and what only looks like one. All are made up."""

import json
import random
import re
import subprocess
import sys
from base64 import b64encode
from urllib.parse import quote, quote_plus

import pytest
from support.governed import governed
from support.journal import sql

from tellwhy import Agent, Journal
from tellwhy.masking import api_keys, masker
from tellwhy.masking.api_keys import keys, may_hold_a_key
from tellwhy.masking.pii import personal_data
from tellwhy.testing import ScriptedModel, call

RANDOM = "Qm7xT2vb" * 4
WEAK = "hunter" + "22"
JWT = ".".join(["ey" + "JhbGciOiJub25lIn0", "ey" + "JzdWIiOiI3In0", RANDOM])
LOGIN = b64encode(f"ada:{WEAK}".encode()).decode()
LINES = f"{RANDOM * 2}\n{RANDOM * 2}\nQm7x=="


def edge(side, kind="RSA ", suffix=""):
    return f"-----{side} {kind}{'private key'.upper()}{suffix}-----"


def secrets_in(text, field="", known=()):
    found = [text[start:end] for start, end, _ in keys(text, [*known], field)]
    if found:  # the check of the whole event must let it through
        assert may_hold_a_key(json.dumps({field: text}, ensure_ascii=False), [*known])
    return found


def personal_in(text, field=""):
    return [(text[start:end], kind) for start, end, kind in sorted(personal_data(text, field))]


def escaped(text):
    return json.dumps(text)[1:-1]


SECRETS = [
    *[(f"authorization: {word} @", RANDOM) for word in ("bearer", "BEARER", "Token")],
    ("sent Bearer @.", RANDOM),
    ("Authorization: Basic @", LOGIN),
    ("with basic @ again", LOGIN),
    ("got @ back", JWT),
    ("A=1\nPAYMENTS_API_KEY=@\nB=2", RANDOM),
    ("export GITHUB_TOKEN='@'", RANDOM),
    ("MAPS_KEY=@", RANDOM),
    ("API_KEY_MAPS=@", RANDOM),
    ("[('Authorization', 'Token @')]", RANDOM),
    ("login failed, password=@, user=ada", "hunter" + "2"),
    ("[default]\naws_secret_access_key = @\nregion = x", f"{RANDOM}/a+b"),
    ("X-Api-Key: @", RANDOM),
    ("API key: @", RANDOM),
    ('{"refreshToken": "@", "expires_in": 3600}', RANDOM),
    ("{'client_secret': '@'}", RANDOM),
    ('{"auths": {"registry": {"auth": "@"}}}', LOGIN),
    ("GET /v1?access_token=@&page=2", RANDOM),
    ("//registry.example/:_authToken=@", RANDOM),
    ("Server=db;Password=@;Database=app", WEAK),
    ("DB_PASSWORD=@", "swordfish"),
    ("DB_PASS=@", "p&s#w0rd!"),
    ("db:\n  password: @\n  port: 1", "swordfish"),
    ('password = "@"', "correct horse battery staple"),
    ('os.environ["SHOP_API_KEY"] = "@"', RANDOM),
    ("- name: DB_PASSWORD\n  value: @", WEAK),
    ("<password>@</password>", WEAK),
    ("machine example.org login ada password @", "swordfish"),
    ("deploy --api-key @ --yes", RANDOM),
    ("curl -s -u ada:@ localhost", WEAK),
    ("My password is @.", WEAK),
    ("密码：@，请保管", WEAK),
    ("postgresql://ada:@\x40db/app", WEAK),
    ("Set-Cookie: sessionid=@; Path=/", RANDOM),
    *[("key:\n@\n", prefix + RANDOM) for prefix in ("sk-proj-", "ghp_", "glpat-", "xoxb-1-")],
    ("a\n@\nb", f"{edge('BEGIN')}\n{LINES}\n{edge('END')}"),
    ("a\n@\nand so on", f"{edge('BEGIN', 'OPENSSH ')}\n{LINES}"),
    ("@\nb", f"{LINES}\n{edge('END')}"),
    ("@", f"{edge('BEGIN')}\nProc-Type: 4,ENCRYPTED\n\n{LINES}"),
    ("@", f"{edge('BEGIN', 'PGP ', ' BLOCK')}\n\n{LINES}\n=Qm7x\n{edge('END', 'PGP ', ' BLOCK')}"),
]


@pytest.mark.parametrize(("around", "secret"), SECRETS)
def test_a_secret_is_found_whole_as_it_stands_and_in_json_text(around, secret):
    text = around.replace("@", secret, 1)

    assert secrets_in(text) == [secret]
    assert secrets_in(json.dumps({"log": text}, ensure_ascii=False)) == [escaped(secret)]


@pytest.mark.parametrize(
    ("field", "value", "secret"),
    [
        ("password", "swordfish", "swordfish"),
        ("accessToken", RANDOM, RANDOM),
        ("api_keys", RANDOM, RANDOM),
        ("token", RANDOM, RANDOM),
        ("Authorization", f"Token {RANDOM}", RANDOM),
        ("Cookie", f"theme=dark; session={RANDOM}", RANDOM),
    ],
)
def test_a_field_may_name_a_secret(field, value, secret):
    assert secrets_in(value, field) == [secret]


def made_up_texts(count):
    """Yield fields and texts that hold a secret or nearly do, spelt and encoded in many ways."""
    pick = random.Random(16).choice
    starts = ["", "", "api", "api ", "the ", "db_", "X-", "--", "--api-", "MAPS_", "login ada "]
    names = "key token secret pass password passwd passphrase passcode pwd credential auth cookie"
    names = [*names.split(), "authorization", "密码", "密碼", "密钥", "密鑰", "口令", "令牌"]
    ends = ["", "", "", "s", "2", "_2", "_maps", "-data", "Base", "Value", " value", "sValue"]
    ends += ["Confirmation", " prod", "1Test", "[0]", "ring"]
    signs = ["=", ": ", " ", "\t", " is ", '": "', " => ", "：", "是", ",\n value: ", " '", ">"]
    shaped = ["AK" + "IA" + "Q7" * 8, "AS" + "IA" + "Q7" * 8, "AI" + "za" + RANDOM + "Qm7", JWT]
    shaped += [f"ya29.{RANDOM}", f"SG.{RANDOM[:22]}.{(RANDOM * 2)[:43]}", f"bearer\t{RANDOM}"]
    shaped += [f"hooks.slack.com/services/T1/B2/{RANDOM}", f"{LINES}\n{edge('END', '', ' BLOCK')}"]
    shaped += [prefix + RANDOM for prefix in api_keys._PREFIXES]
    shaped += [around.replace("@", secret, 1) for around, secret in SECRETS]
    encodings = [
        *(str, str, str, quote, quote_plus, repr, ascii, json.dumps),
        lambda text: repr(text.encode()),
        lambda text: quote(text, safe="").replace("-", "%2D").replace(".", "%2e"),
        lambda text: json.dumps(text).replace("/", "\\/"),
        lambda text: text.replace(one := pick(text), f"\\u{ord(one):04X}"),
    ]
    for _ in range(count):
        name = pick([str, str.upper, str.title])(pick(starts) + pick(names)) + pick(ends)
        value = pick([RANDOM, WEAK, "swordfish", f"session={RANDOM}"])
        field, text = pick([(name, value), ("", name + pick(signs) + value), ("", pick(shaped))])
        text = pick(["", "", " ", "a\n", "见"]) + text + pick(["", "", "'", "</b>", " ok"])
        yield field, pick(encodings)(pick(encodings)(text))


def test_the_quick_checks_never_rule_out_a_secret(monkeypatch):
    texts = [*made_up_texts(10_000)]
    found = [secrets_in(text, field) for field, text in texts]

    monkeypatch.setattr(api_keys, "_shows_a_sign", lambda text, known: True)

    assert sum(map(bool, found)) > 3000
    for (field, text), secrets in zip(texts, found, strict=True):
        assert secrets_in(text, field) == secrets, (field, text)


@pytest.mark.parametrize(
    "text",
    [
        "The key point is that the author will pass a token of thanks to the secretary.",
        "Flights to Asia: /asia/fares-for-the-coming-summer-season, with cookies on board.",
        "Qm7keY3xTpWd2vbEYJxAizaQ",
        "请密切关注",
    ],
)
def test_the_quick_check_rules_out_what_only_resembles_a_sign(text):
    assert not may_hold_a_key(json.dumps({"value": text}, ensure_ascii=False), [])


@pytest.mark.parametrize("encode", [str, quote, quote_plus, escaped, lambda key: quote(quote(key))])
def test_a_key_of_this_process_is_found_however_it_is_encoded(encode):
    key = 'ab12+cd/"é 34ef=='

    assert secrets_in(f"401 for ?k={encode(key)}&a=1", known=[key]) == [encode(key)]


@pytest.mark.parametrize(
    "text",
    [
        *[
            around.format(reference)
            for around in ("postgresql://ada:{}@db/app", "API_KEY={}", '{{"password": "{}"}}')
            for reference in (
                *("{password}", "${DB_PASSWORD}", "$DB_PASSWORD", "%s", "%(password)s", "****"),
                *("<your-key>", "{{secret}}", "YOUR_API_KEY", "your-key-here", "[KEY_0a1b2c3d]"),
            )
        ],
        "password = get_password()",
        'api_key = os.environ["SHOP_API_KEY"]',
        "connect(user=user, password=db_password, api_key=settings.api_key2)",
        "def login(password: str, token: Token | None = None):",
        'password = input("Password: ") or read("b")',
        "Authorization: Bearer $TOKEN",
        "Bearer authentication and basic economy",
        "The password is incorrect. Password: required",
        "sk-2026-summer-collection-red",
        "hf_hub_download_with_retries_v2",
        "PWD=/home/Ada",
        'TLS_CLIENT_KEY = "tls_client_key"',
        "password = b64_value",
        "Password: 8-20 characters",
        "pass: 1234 fail: 3",
        "the secret: patience",
        "max_tokens=4096, token_count: 123456789",
        "http://localhost:8000?to=ada@example.org",
        f"?page_token={RANDOM}&nextToken={RANDOM}",
        f"Idempotency-Key: {RANDOM} CACHE_KEY={RANDOM} api_key_id={RANDOM}",
        f"{edge('BEGIN')}\n...\n{edge('END')}",
    ],
)
def test_text_with_no_secret_stays(text):
    assert secrets_in(text) == []


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[
            (name, RANDOM)
            for name in ("key", "next_page_token", "idempotency_key", "password_hash")
        ],
        ("password", "Must be at least 8 characters"),
        ("token_type", "Bearer"),
        ("boarding_pass", "AB12345"),
        ("authorization", "approved"),
    ],
)
def test_a_field_with_no_secret_stays(field, value):
    assert secrets_in(value, field) == []


PERSONAL = {
    "PHONE": [
        *("(415)-555-0132", "415.555.0132", "1-800-555-0199", "+14155550132", "+1 555 0100"),
        *("07700900123", "020 7946 0958", "+44 (0)20 7946 0958", "0044 20 7946 0958"),
        *("06 12 34 56 78", "06.12.34.56.78", "030/12345678", "0151 23456789", "090-1234-5678"),
        *("01012345678", "0755-81234567", "138 1234 5678", "(+86) 13812345678", "(02) 9876 5432"),
        *("98765 43210", "(11) 91234-5678", "8 (912) 345-67-89", "612 34 56 78"),
    ],
    "EMAIL": [
        *("olive@example.org", "josé.garcía@example.es", "tilda@mühle.example"),
        *("o'neil+news@mail.example.org", "иван@пример.рф", "张三@例子.中国"),
    ],
    "CARD": [
        *("4111 1111 1111 1111", "4111.1111.1111.1111", "3782 822463 10005", "3782 8224 6310 005"),
        *("2223003122003222", "6212 3456 7890 1234 569", "621234 5678901234569"),
    ],
    "ID": ["11010519491231002X"],
}
VALUES = [(value, kind) for kind, values in PERSONAL.items() for value in values]


@pytest.mark.parametrize(("value", "kind"), VALUES)
def test_personal_data_is_found_whole(value, kind):
    for around in (
        "{}",
        "Use {}.",
        "请联系{}谢谢",
        "({})",
        "-{}",
        "exp 12/2027 {}",
        "1. {}, 2 more",
    ):
        assert personal_in(around.format(value)) == [(value, kind)], around


@pytest.mark.parametrize(("value", "kind"), VALUES)
@pytest.mark.parametrize("encode", [escaped, quote, quote_plus, lambda text: ascii(text)[1:-1]])
def test_a_span_neither_begins_nor_ends_inside_an_escape(value, kind, encode):
    for sign in "\n\t\r =，":
        text = encode(f"sent, to{sign}{value}{sign}bye")

        assert personal_in(text) == [(encode(value), kind)], text


@pytest.mark.parametrize(
    ("text", "field", "found"),
    [
        ("4155550132", "homePhone", ["4155550132"]),
        ("91234567", "手机号", ["91234567"]),
        ('{"phone": 4155550132.0}', "", ["4155550132"]),
        ("Call me at 4155550132 or 4155550133", "", ["4155550132", "4155550133"]),
        ("Phone number for Ann: 4155550132", "", ["4155550132"]),
        ("4155550132 (mobile)", "", ["4155550132"]),
        ("item,name,phone\n4155550199,Ann,4155550132", "", ["4155550132"]),
        ("Tel: 612 345 678", "", ["612 345 678"]),
        ("联系人：1.13812345678 2.13912345678", "", ["13812345678", "13912345678"]),
        ("13812345678 13912345678", "", ["13812345678", "13912345678"]),
        ("+44 20 7946 0958 24 hours", "", ["+44 20 7946 0958"]),
        ("4111 1111 1111 1111 12/27 123", "", ["4111 1111 1111 1111"]),
        ("see...'olive@example.org'", "", ["olive@example.org"]),
        (json.dumps("CORP\\nancy@example.org"), "", ["nancy@example.org"]),
        (json.dumps(json.dumps({"to": "\nolive@example.org"})), "", ["olive@example.org"]),
        (repr("\nrené@example.org".encode()), "", ["ren\\xc3\\xa9@example.org"]),
    ],
)
def test_what_stands_around_a_value_helps_to_find_it(text, field, found):
    assert [value for value, _ in personal_in(text, field)] == found


@pytest.mark.parametrize(
    "text",
    [
        *(
            "20250314093003_add_shelves.sql",
            "2026-03-14 09:30:03",
            "01.02.2026 10:30",
            "05-12-2026",
        ),
        *("1766688000", "1766688000000", "1766688000.123456", "call at 1766688000"),
        *("4155550132", "order 13812345678", "订单号：202503142025031412", "112-1234567-1234567"),
        *("0000123456", "02134-1234", "ISBN 0-306-40615-2", "1 234 567 890", "+1234567.89"),
        *("$13812345678", "13812345678.25", "3.14159265358", "10.0.19045.3803", "192.168.100.200"),
        *("INV-0123-456789", "60000-70000", "2026 03 14 09 30 03", "100 200 3000"),
        *("logo@2x.png", "react@18.2.0", "9f" + "13812345678" + "c0ffee" * 4),
    ],
)
def test_other_numbers_stay_readable(text):
    assert personal_in(text) == []


@pytest.mark.parametrize("mask", [False, True])
@pytest.mark.parametrize("text", [f"password: {WEAK}, 07700900123", "redis://:${PW}@cache"])
def test_a_run_replays_though_an_earlier_release_found_other_things(text, mask, monkeypatch):
    def read() -> str:
        return text

    def templates(text, *_):
        return [(*found.span(), "KEY") for found in re.finditer(r"\$\{PW\}", text)]

    def agent(instructions):
        model = ScriptedModel([call("read"), text])
        return Agent(model=model, tools=[read], instructions=instructions, mask=mask)

    with monkeypatch.context() as earlier:
        earlier.setattr(masker, "keys", templates)
        earlier.setattr(masker, "personal_data", lambda *_: [])
        run = agent(text).run("Go")

    assert agent(text).replay(run.id) is None
    assert agent(f"{text} Be brief.").replay(run.id)["what"] == "instructions"


def test_a_password_reaches_its_approved_call_and_then_leaves_the_vault(database):
    given, password = [], "plum" + "-42-tart"

    def add_user(name: str, password: str) -> str:
        given.append(password)
        return "added"

    def agent():
        return governed(
            "", call("add_user", name="ada", password=password), tools=[add_user], default="ask"
        )

    run = agent().run("Add ada")
    Journal().approve(run.approval.id, by="ops")

    assert agent().resume(run.id).status == "done" and given == [password]
    assert not sql("SELECT * FROM vault") and password not in str(sql("SELECT body FROM events"))


def test_a_passwords_placeholder_cannot_be_worked_out_from_a_guess():
    code = "from tellwhy.masking.masker import *; print(Masker({}).mask('PASSWORD=plum-42-tart'))"

    first, second = (subprocess.check_output([sys.executable, "-c", code]) for _ in range(2))

    assert b"[KEY_" in first and first != second
