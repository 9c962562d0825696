"""Starts a real gateway for a test, and sends HTTP requests to it."""

import http.client
import json
import signal
import subprocess
from itertools import chain
from urllib.parse import urlsplit

import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.kit import HELLO, STOKER, eventually


class GatewayClient:
    """Sends requests to a gateway, in plain HTTP or through OpenAI's SDK."""

    def __init__(self, url):
        self.url = url

    def sdk(self, kind=openai.OpenAI, api_key="unused", **options):
        strict = {"_strict_response_validation": True, "max_retries": 0}
        return kind(base_url=self.url, api_key=api_key, **strict | options)

    def open(self, path, body=None, method=None, **headers):
        """Send a request, and return its connection without waiting for the response."""
        connection = http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=30)
        data = json.dumps(body) if isinstance(body, dict) else body
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    def fetch(self, *arguments, **headers):
        connection = self.open(*arguments, **headers)
        response = connection.getresponse()
        response.text = response.read().decode()
        connection.close()
        return response

    def chat(self, headers=None, **body):
        return self.fetch("/v1/chat/completions", {"messages": HELLO, **body}, **headers or {})

    def metrics(self, **headers):
        families = text_string_to_metric_families(self.fetch("/metrics", **headers).text)
        samples = (sample for family in families for sample in family.samples)
        return {(each.name, *each.labels.values()): each.value for each in samples}

    def model_ids(self, **headers):
        return [each["id"] for each in json.loads(self.fetch("/v1/models", **headers).text)["data"]]

    def wait_until_ready(self):
        eventually(lambda: self.fetch("/ready").status == 200)
        return self


class GatewayProcess(GatewayClient):
    """Runs a `stoker` command with its gateway on a free port, and is a client of it."""

    def __init__(self, *arguments, **options):
        command = [*STOKER, *map(str, arguments), "--http", "127.0.0.1:0"]
        if arguments[0] == "serve" and "--standby" not in arguments:
            command.append("--no-standby")  # Its start would cost each test a second.
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options)
        self.early_lines = []  # The worker may log before the gateway has started.
        while not (line := self.process.stderr.readline()).startswith("Serving http"):
            assert line, "".join(self.early_lines)
            self.early_lines.append(line)
        super().__init__(line.split()[1])

    def reload(self, config, text):
        config.write_text(text)
        self.process.send_signal(signal.SIGHUP)

    def logged(self, text):
        """Wait for the next log line that holds this text."""
        early, self.early_lines = self.early_lines, []
        return next(line for line in chain(early, self.process.stderr) if text in line)

    def close(self):
        self.process.kill()
        self.process.communicate()


def events(response):
    """Parse a server-sent event stream, which must end with `[DONE]`."""
    *lines, end = response.text.split("\n\n")
    assert (lines[-1], end) == ("data: [DONE]", "")
    return [json.loads(line.removeprefix("data: ")) for line in lines[:-1] if line[0] != ":"]


def error_of(response):
    """Return a response's error object, which must have OpenAI's fields."""
    error = json.loads(response.text)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


def has_code(code):
    return lambda error: error.code == code
