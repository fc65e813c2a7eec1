import json
import logging
from decimal import Decimal

import pytest

from chervil.operations.display import plain, plain_text
from chervil.store import open_store
from chervil.utils.redaction import ShortRepr, redact
from chervil.worker.logs import JsonFormatter, TextFormatter


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("redis://:p@ss/w@host/0", "redis://:***@host/0"),
        ("amqp://u:one@a amqp://u:two@b", "amqp://u:***@a amqp://u:***@b"),
        ("https://host/?access_token=abc&page=2", "https://host/?access_token=***&page=2"),
        ("{'api_key': 'a b', 'n': 1}", "{'api_key': '***', 'n': 1}"),
        ('{"clientSecret":"a\\"b","n":1}', '{"clientSecret":"***","n":1}'),
        ("{'secret': b'a b'}", "{'secret': b'***'}"),
        ('PASSWORD = "a b"', 'PASSWORD = "***"'),
        (r'"{\"token\": \"abc\", \"n\": 1}"', r'"{\"token\": *** \"n\": 1}"'),
        ("Authorization: Bearer abc", "Authorization: ***"),
        ("login(password='cut off", "login(password='***'"),
        ("docker run -u 1000:1000 mysql -p shop", "docker run -u 1000:1000 mysql -p shop"),
        ("max_tokens=100 at http://host:80/", "max_tokens=100 at http://host:80/"),
    ],
)
def test_text(text, shown):
    assert redact(text) == shown
    assert redact(shown) == shown


# Each § is a part of a secret, and "kept" must survive.
LEAKS = [
    "Authorization: Token § kept",
    "proxy-authorization: Negotiate §== kept",
    'Authorization: Digest username="§ §", realm="§", response="§" kept',
    "Authorization: AWS4-HMAC-SHA256 Credential=§/s3, SignedHeaders=a;b, Signature=§ kept",
    "HTTP_AUTHORIZATION=Token § kept",
    "X-Auth-Token: Bearer § kept",
    "Cookie: a=§; b=§;c=§\nkept",
    'Set-Cookie: a="§ §"; Expires=Wed, 21 Oct 2037 07:28:00 GMT; HttpOnly, b=§\nkept',
    r"b'GET / HTTP/1.1\r\nAuthorization: Token §\r\nCookie: a=§; b=§\r\nHost: kept'",
    "{'Authorization': 'Token §', 'Cookie': 'a=§; b=§', 'n': 'kept'}",
    "[('Authorization', 'Token §'), (b'cookie', b'a=§; b=§'), ('n', 'kept')]",
    """{"cookies": {"a": "§", "b": ["§}", "§"]}, "n": "kept"}""",
    """{\n  "password" : "§ §",\n  "credentials": [\n    "§"\n  ],\n  "n": "kept"\n}""",
    r"""'{\"Authorization\": \"Token §\", \"password\": \"§ §\", \"n\": \"kept\"}'""",
    """[{"name": "DB_PASS", "value": "§"}, "kept"]""",
    "get(url, auth=('ada', '§'), kept=1) password=SecretStr('§ §')",
    "DB_PASS=§ PGPASS=§ dbPass=§ pwd=§ pw=§ pass=§ STRIPE_KEY=§ REDIS_AUTH=§ kept",
    "SMTP_PASS_PROD=§ smtp_pass_staging=§ DB_PW_EU=§ first_pass_result=kept",
    "curl -u me:§ -su 'me:§ §' --user=me:§ --proxy-user me:§ kept",
    "Command '['curl', '-u', 'me:§', 'kept']' failed",
    "mysql -h db -p§ kept; mysqldump -p'§ §' kept; mysql -p kept; mkdir -pkept",
    "Command '['mysql', '-uroot', '-p§', 'kept']' failed",
    "sshpass -p § ssh kept; redis-cli -h db -a § kept",
    "environ['DB_PASS'] = '§' kept",
    "password=§&§,token='§ §' kept",
    "Server=db;Uid=ada;Pwd=§ §;AccountKey=§==;Password={§;§};Database=kept",
    "https://host/maps?key=§&sig=§&X-Amz-Signature=§&q=kept",
    "http://host:80/?next=redis://:§@kept",
    "Command '['psql', '--password', '§', 'kept']' and mysql --password § failed",
    "<login><password>§ §</password>kept</login>",
    "kept -----BEGIN RSA PRIVATE KEY-----\n§\n§\n-----END RSA PRIVATE KEY-----",
    "kept -----BEGIN PRIVATE KEY-----\n§\n§",
    "the API key: § kept",
]


@pytest.mark.parametrize("text", LEAKS)
def test_no_part_of_a_secret_is_left(text):
    error = ValueError(text)
    record = logging.makeLogRecord({"msg": text, "exc_info": (ValueError, error, None), "request": text})
    for shown in (
        redact(text),
        plain(text),
        TextFormatter("%(message)s").format(record),
        JsonFormatter().format(record),
    ):
        assert "§" not in shown
        assert "kept" in shown
    assert redact(redact(text)) == redact(text)


def test_a_token_is_known_by_its_shape():
    token, jwt = "0123456789abcdef" * 2, "eyJhbGciOiJub25lIn0.eyJzdWIiOiJhZGEifQ.c2ln"
    assert redact(f"https://{token}@host/1 Bearer {token} {jwt}") == "https://***@host/1 Bearer *** ***"


@pytest.mark.parametrize(
    "text",
    [
        "group_key=a unique_key='b' routing_key: c key=d GROUP_KEY=e sorted(rows, key=len) {'key': 'f'}",
        "passed=3 pass=3 bypass=cache compass: north first_pass=True author=ada, and all tests pass: good",
        "token_count=12 tokens: 5 tokenizer=bpe ?monkey=1&keyword=2",
        "botocore.exceptions.NoCredentialsError: Unable to locate them",
        "if token == other: fields = ['password', 'email', 'name']",
        "http://localhost:8000/users/@ada?mail=ada@example.com ssh://git@host/repo",
        "Password:\nthe next line",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert redact(text) == text


@pytest.mark.parametrize(
    "piece",
    [
        "a",
        "a-",
        "a=",
        "a', '",
        "a>",
        "pwd=",
        "pwd=(",
        "pwd=\\'",
        ";pwd=a ",
        'cookie: a="',
        "eyJ-",
        "--a",
        "'\\",
        " ",
    ],
)
def test_hostile_text_is_read_in_one_pass(piece):
    """At this length, a pass from each position would outlast the test's time limit many times over."""
    for start in ("", "pwd=(", "Authorization: "):
        assert "§" not in redact(f"token=§ {start}{piece * (100_000 // len(piece))}")


def test_a_value_is_shortened_after_its_secrets_are_hidden():
    header = "Authorization: Token " + "§" * 50
    assert "§" not in ShortRepr().repr([header, ValueError(header)])
    assert "SS" not in ShortRepr().repr(b"Authorization: Token " + b"S" * 50)


def test_headers_as_bytes_and_a_commands_flags():
    assert plain(
        [(b"cookie", b"a=b"), ["psql", "--password", "x", "shop"], {"DB_PASS": "x", "group_key": "k"}]
    ) == [
        ["b'cookie'", "***"],
        ["psql", "--password", "***", "shop"],
        {"DB_PASS": "***", "group_key": "k"},
    ]


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("redis://:two words@host/0", "redis://:***@host/0"),
        ("redis://lone-password@host/0", "redis://***@host/0"),
        ("redis://me@work:pw@host/0", "redis://me@work:***@host/0"),
        (
            "redis+sentinel://host/main?sentinel_password=a b",
            "redis+sentinel://host/main?sentinel_password=***",
        ),
        (f"postgresql://me:{'long' * 1_000}@host/db", "postgresql://me:***@host/db"),
        ("postgresql://me@host:5432/db?password=a@b", "postgresql://me@host:5432/db?password=***"),
    ],
    ids=lambda url: url[:40],
)
def test_a_stores_location(url, shown):
    assert open_store(url).location == shown


def test_values():
    value = {"a": [{"DB_PASSWORD": {"x": 1}}], "headers": [("X-Api-Key", "k")], "b": b"token=t", "tokens": 5}
    assert plain(value) == {
        "a": [{"DB_PASSWORD": "***"}],
        "headers": [["X-Api-Key", "***"]],
        "b": "b'token=***",
        "tokens": 5,
    }


def test_a_cut_never_bares_part_of_a_password():
    for room in range(40):
        assert "§" not in plain_text("redis://user:§§§§§§§§@host " + "x" * 9_000, room)


def test_anything_becomes_bounded_json():
    loop = []
    loop.append(loop)
    odd = [float("nan"), 10**5_000, Decimal("1.5"), "\ud800", {1, 2}, {(1, 2): object()}, loop]
    for value in (odd, ["x" * 10**6] * 100, dict.fromkeys(range(10**5)), "://:" * 10**5, "token" * 10**5):
        assert len(json.dumps(plain(value), allow_nan=False, ensure_ascii=False).encode()) < 200_000
