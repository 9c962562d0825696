"""API keys, the Host and Origin checks, CORS and TLS."""

import http.client
import ssl
import subprocess
from contextlib import closing

import openai
import pytest

from stoker.config import keys
from tests.http_kit import error_of, has_code
from tests.kit import ENDLESS, HELLO, eventually, refusal

TEAM = """
log_level = "INFO"
limits = { max_streams_per_client = 1, max_frame_bytes = 4096 }
http.keys = [
    { name = "ada", key = "ada-key" },
    { name = "bob", key = "bob-key", priority = "background" },
]
"""
ADA, BOB = ({"authorization": f"Bearer {name}-key"} for name in ("ada", "bob"))


def test_each_key_has_its_own_limits_metrics_and_log_lines(serve, connect, faults):
    faults(seconds_per_step=0.01)
    gateway, native = serve(toml=TEAM).wait_until_ready(), connect()
    with pytest.raises(openai.AuthenticationError, check=has_code("invalid_api_key")):
        gateway.sdk(api_key="ada-ke").models.list()
    assert [gateway.fetch(path).status for path in ("/health", "/metrics")] == [200, 401]
    assert gateway.chat({"authorization": "Bearer é"}).status == 401
    with closing(gateway.open("/v1/chat/completions", {"messages": HELLO, **ENDLESS}, **ADA)):
        eventually(lambda: native.status().streams)
        refused = gateway.chat(ADA, stream=True)
        assert (refused.status, refused.headers["retry-after"]) == (429, "1")
        assert gateway.chat(BOB, max_tokens=1).status == 200
    assert gateway.fetch("/v1/completions", iter([b" " * 5000]), **BOB).status == 413
    metrics = gateway.metrics(**ADA)
    assert metrics["stoker_requests_total", "ada", "rate_limit_exceeded"] == 1
    assert metrics["stoker_requests_total", "anonymous", "invalid_api_key"] == 3
    assert metrics["stoker_completion_tokens_total", "bob", "tiny"] == 1
    gateway.process.terminate()
    log = gateway.process.stderr.read()
    assert "bob /v1/chat/completions: ok" in log
    assert log.count("invalid_api_key (401) from 127.0.0.1") == 3
    assert "ada-ke" not in log
    assert "-key" not in log


def test_a_keys_priority_is_the_default_of_its_requests(serve, connect, faults):
    faults(seconds_per_step=0.01)
    gateway, native = serve(toml=TEAM).wait_until_ready(), connect()
    crowd = native.completions.create(prompt="a", n=64, stream=True, on_token=id, **ENDLESS)
    next(crowd)
    assert gateway.chat(ADA, max_tokens=1).status == 200
    assert gateway.chat(BOB, max_tokens=1, priority="normal").status == 200
    before = native.status().counters.preemptions
    with closing(gateway.open("/v1/chat/completions", {"messages": HELLO}, **BOB)):
        eventually(lambda: native.status().queue.waiting and native.status().streams == 2)
        assert native.status().counters.preemptions == before


def test_hosts_and_origins_are_checked_and_cors_is_opt_in(serve):
    gateway = serve("--allow-host", "https://llm.test:8443", "--cors-origin", "https://App.test/")
    for host, status in (
        ("localhost:1", 200),
        ("[::1]", 200),
        ("LLM.test", 200),
        ("evil.test", 403),
    ):
        assert gateway.fetch("/v1/models", host=host).status == status
    for origin in ("https://evil.test", "null", "http://localhost:3000"):
        assert error_of(gateway.chat({"origin": origin}))["code"] == "origin_not_allowed"
    assert "WARNING" in gateway.logged("host_not_allowed (403)")
    assert gateway.metrics()["stoker_requests_total", "anonymous", "origin_not_allowed"] == 3
    asking = {"origin": "https://app.test", "access_control_request_method": "POST"}
    for response in (
        gateway.fetch("/v1/completions", None, "OPTIONS", **asking),
        gateway.fetch("/v1/models", origin="https://app.test"),
    ):
        assert response.status == 200
        assert response.headers["access-control-allow-origin"] == "https://app.test"


def test_a_path_cannot_forge_a_log_line(serve):
    gateway = serve(toml=TEAM)
    assert gateway.fetch("/v1/%0AFORGED%1B").status == 401
    assert r"'/v1/\nFORGED\x1b': invalid_api_key (401)" in gateway.logged("FORGED")


def test_listening_beyond_loopback_needs_a_key(models, port):
    assert "--insecure" in refusal("serve", models["dense"], "--http", f"0.0.0.0:{port}")


def test_tls_works_with_a_key_from_the_environment_and_a_curve_worker(
    serve, home, port, monkeypatch
):
    certificate, key = home / "cert.pem", home / "key.pem"
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"]
    subprocess.run([*request, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    assert "TLS" in refusal("gateway", "--tls-cert", key)
    monkeypatch.setenv("STOKER_API_KEY", "secret")
    public, secret = keys.generate(home / "worker")
    curve = ["--bind", f"tcp://127.0.0.1:{port}", "--key", secret, "--allow", public]
    gateway = serve("--tls-cert", certificate, "--tls-key", key, *curve)
    trust = ssl.create_default_context(cafile=certificate)
    place = gateway.url.replace("127.0.0.1", "localhost").split("/")[2]
    with closing(http.client.HTTPSConnection(place, context=trust)) as connection:
        for given, status in (("wrong", 401), ("secret", 200)):
            body = '{"prompt": "a", "max_tokens": 1}'
            connection.request(
                "POST", "/v1/completions", body, {"authorization": f"Bearer {given}"}
            )
            with connection.getresponse() as response:
                assert (response.status, bool(response.read())) == (status, True)
