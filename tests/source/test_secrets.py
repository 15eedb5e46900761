import base64
import hashlib

import pytest

from vulnhunt.method.target.survey import TargetFile
from vulnhunt.source.parsing import Parsed
from vulnhunt.source.purposes import classify
from vulnhunt.source.surveying.secrets import find_secrets

# Made here, so that no scanner finds a credential in this file.
NOISE = base64.b64encode(hashlib.sha512(b"noise").digest()).decode().replace("+", "a").replace("/", "b")[:64]
AWS = "AKIA" + base64.b32encode(hashlib.sha256(b"noise").digest()).decode()[:16]
BEGIN, END = (f"-----{word} RSA PRIVATE KEY-----" for word in ("BEGIN", "END"))


def secrets_in(name, text):
    language, purpose = classify(name, text)
    found = find_secrets(Parsed(TargetFile(path=name, language=language, purpose=purpose), text))
    return [(s.kind + "+" * s.continued, text.split("\n")[s.line - 1][s.start : s.end]) for s in found]


@pytest.mark.parametrize(
    ("name", "line", "kind", "value"),
    [
        ("a.md", "use {} now", "aws_access_key", AWS),
        ("a.py", "token = '{}'", "github_token", "ghp_" + NOISE[:36]),
        ("a.py", "URL = 'postgres://app:{}@db/app'", "url_password", "w1n@ter"),
        ("a.py", "\u0130 = 1; app.config['SECRET_KEY'] = '{}'", "secret_key", "dev"),
        ("a.py", "app.secret_key = b'{}'", "secret_key", "secret"),
        ("a.py", "SECRET_KEY = '{}'", "secret_key", "#k{a}9$(x2_lq0&zv8w!e7r^t5y@u3i*o1p-s4d6f=ghjbnmc"),
        ("a.py", "key = os.environ.get('JWT_SECRET', '{}')", "secret_key", "fallback"),
        ("a.py", "jwt.encode(claims, '{}', algorithm='HS256')", "secret_key", "hunter22"),
        ("a.js", "jwt.sign({{ id, name }}, '{}')", "secret_key", "hunter22"),
        ("a.py", "SECRET_COOKIE_KEY = '{}'", "secret_key", "hunter22"),
        ("a.py", 'if password == "{}":', "password", "letmein"),
        ("a.py", 'db_password: str = "{}"', "password", "hunter22"),
        ("a.js", "const s = process.env.SESSION_SECRET || '{}';", "secret_key", "keyboard cat"),
        ("a.js", "fetch(u, {{headers: {{Authorization: 'Bearer {}'}}}})", "api_key", NOISE[:30]),
        ("a.go", 'var jwtKey = []byte("{}")', "secret_key", "gopher"),
        ("a.yml", "    - POSTGRES_PASSWORD={} # local", "password", "hunter22"),
        ("a.properties", "spring.datasource.password={}", "password", "hunter22"),
        ("a.json", '{{"apiKey": "{}"}}', "api_key", NOISE[:32]),
        ("a.xml", "<password>{}</password>", "password", "hunter22"),
    ],
)
def test_a_credential_is_found_exactly(name, line, kind, value):
    assert secrets_in(name, f"first\n{line.format(value)}\n") == [(kind, value)]


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("a.py", "password = request.form['password']"),
        ("a.py", "PASSWORD = 'password'"),
        ("a.py", "password_field = 'hunter22'"),
        ("a.py", "errors = {'password': 'Too short'}"),
        ("a.py", "API_KEY = 'your-api-key-goes-here-123'"),
        ("a.py", "SECRET_KEY = 'APP_SECRET_KEY'"),
        ("a.py", "token = 'identifier'"),
        ("a.py", "key = 'cache:users:2024:summary'"),
        ("a.py", "private_key = '/etc/ssl/private/site2024.pem'"),
        ("a.py", "sql = \"WHERE password = '\" + given + \"' AND name = '%s'\""),
        ("a.py", "url = f'postgres://{user}:{password}@{host}/db'"),
        ("a.py", f"HEADER = '{BEGIN}'"),
        ("a.js", "type = shown ? 'password' : 'text'"),
        ("a.md", "AKIA" + "IOSFODNN7EXAMPLE or https://user:password@host/"),
        ("a.yml", "password: ${{ secrets.DB }}"),
        ("a.sh", "PASSWORD=$FROM_VAULT"),
    ],
)
def test_a_look_alike_is_left_out(name, line):
    assert secrets_in(name, line) == []


def test_all_of_a_private_key_is_found_and_only_its_first_line_stands_alone():
    block = [BEGIN, "Proc-Type: 4,ENCRYPTED", "", NOISE, NOISE[::-1], "c2hvcnQx==", END, NOISE]
    expected = [("private_key", NOISE), ("private_key+", NOISE[::-1]), ("private_key+", "c2hvcnQx==")]
    assert secrets_in("key.pem", "\n".join(block)) == expected
    body = rf"{NOISE}\n{NOISE}"
    assert secrets_in("a.json", rf'{{"private_key": "{BEGIN}\n{body}\n{END}\n"}}') == [("private_key", body)]
