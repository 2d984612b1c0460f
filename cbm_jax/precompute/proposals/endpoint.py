"""A language model behind an OpenAI-compatible `chat/completions`."""

import ipaddress
import os
import re
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from email.utils import parsedate_to_datetime
from typing import Any

import httpx
import tenacity

from cbm_jax.errors import CbmError
from cbm_jax.precompute.proposals.asking import TEMPERATURE, Answered, Request
from cbm_jax.precompute.proposals.replies import Reply
from cbm_jax.progress import say

# Not a provider's own variable, whose key would then go to any endpoint that is named.
KEY_VARIABLE = "CBM_JAX_API_KEY"
TRIES = 6
FIRST_WAIT_SECONDS = 1.0  # and twice as long each time
LONGEST_WAIT_SECONDS = 300
_ROUTE = "/chat/completions"
_RESUME = "The replies so far are kept: run the command again to go on."
_PLACEHOLDER_LENGTH = 7  # local servers take a key such as "test", which a concept may contain


class _TransientError(Exception):
    def __init__(self, cause: str, wait: float = 0) -> None:
        super().__init__(cause)
        self.wait = wait


class Endpoint:
    """A chat model behind a URL. No redirect is followed, so the key goes only to that address."""

    is_seeded = False

    def __init__(self, url: str, name: str, timeout: float, parallel: int) -> None:
        self.name, self._timeout, self._parallel = name, timeout, parallel
        self._url = _completions_url(url)
        self._shown = str(self._url.copy_with(query=None))
        self.identity = {"url": str(self._url), "model": name}
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not re.fullmatch("[!-~]*", self._key):
            raise CbmError(f"{KEY_VARIABLE} holds a space or an odd character. Set it to the key.")
        if self._key and self._url.scheme == "http" and not _is_loopback(self._url.host):
            raise CbmError(
                f"The key in {KEY_VARIABLE} would go to {self._url.host} unencrypted. Give an "
                "https address or a tunnel on localhost as --endpoint, or unset the key."
            )
        self._refused: set[str] = set()

    def replies(self, requests: Sequence[Request]) -> Iterator[Answered]:
        """After a failure nothing more is sent, but the replies on their way are still given."""
        stop = threading.Event()
        failures: list[CbmError] = []

        def answer(request: Request) -> Reply | None:
            try:
                return self._persist(client, request, stop)
            except CbmError as error:
                failures.append(error)
                stop.set()
                return None

        with self._client() as client, ThreadPoolExecutor(self._parallel) as pool:
            try:
                asked = {pool.submit(answer, request): request for request in requests}
                for future in as_completed(asked):
                    if reply := future.result():
                        yield [(asked[future], reply)]
            finally:
                stop.set()
        if failures:
            raise failures[0]

    def _client(self) -> httpx.Client:
        return httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=self._timeout,
            limits=httpx.Limits(max_connections=self._parallel),
            trust_env=not _is_loopback(self._url.host),  # a proxy's localhost is not ours
        )

    def _persist(
        self, client: httpx.Client, request: Request, stop: threading.Event
    ) -> Reply | None:
        def wait(state: tenacity.RetryCallState) -> float:
            error = state.outcome and state.outcome.exception()
            assert isinstance(error, _TransientError)
            if error.wait > LONGEST_WAIT_SECONDS:
                asked = f"asks for {error.wait:,.0f} s"
                raise CbmError(f"{self._shown} {error}, and {asked}. {_RESUME}")
            seconds = max(error.wait, tenacity.wait_exponential(FIRST_WAIT_SECONDS)(state))
            if state.attempt_number < TRIES:
                say(f"{self._shown} {error}. Trying again in {seconds:.0f} s.")
            return seconds

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_TransientError),
            stop=tenacity.stop_after_attempt(TRIES),
            wait=wait,
            sleep=tenacity.sleep_using_event(stop),
            reraise=True,
        )
        try:
            return retrying(lambda: None if stop.is_set() else self._post(client, request))
        except _TransientError as error:
            raise CbmError(f"After {TRIES} tries, {self._shown} {error}. {_RESUME}") from None

    def _post(self, client: httpx.Client, request: Request) -> Reply:
        body = self._body(request)
        try:
            response = client.post(self._url, json=body)
        except httpx.TimeoutException:
            raise _TransientError(f"was silent for {self._timeout:g} s (--timeout)") from None
        except httpx.ConnectError as error:
            cause = f"Cannot reach {self._shown} ({self._excerpt(error)})"
            raise CbmError(f"{cause}. Check --endpoint and the server.") from None
        except httpx.RequestError as error:
            raise _TransientError(f"gave no whole answer ({self._excerpt(error)})") from None
        if response.is_success:
            return self._read(response)
        complaint = _complaint(response)
        field = complaint.get("param")
        # OpenAI's reasoning models refuse these two, and say which.
        unsupported = str(complaint.get("code")).startswith("unsupported")
        if unsupported and field in ("max_tokens", "temperature") and field in body:
            self._refused.add(field)
            return self._post(client, request)
        raise self._failure(response)

    def _body(self, request: Request) -> dict[str, Any]:
        limit = "max_completion_tokens" if "max_tokens" in self._refused else "max_tokens"
        body = {"model": self.name, "messages": request.messages, limit: request.max_tokens}
        return body if "temperature" in self._refused else body | {"temperature": TEMPERATURE}

    def _read(self, response: httpx.Response) -> Reply:
        try:
            choice = response.json()["choices"][0]
            content = choice["message"].get("content") or ""
            if isinstance(content, list):
                content = "".join(part.get("text", "") for part in content)
            text = content.encode(errors="replace").decode()  # half of a surrogate pair
        except (ValueError, LookupError, TypeError, AttributeError):
            cause = f"sent no chat completion ({self._reason(response)})"
            if not response.text.lstrip().startswith("<"):
                raise _TransientError(cause) from None
            fix = "Check --endpoint, which usually ends in /v1"
            raise CbmError(f"{self._shown} {cause}. {fix}.") from None
        if choice.get("finish_reason") == "content_filter":
            return Reply("")
        if len(self._key) > _PLACEHOLDER_LENGTH:
            text = self._without_key(text)
        return Reply(text, choice.get("finish_reason") == "length")

    def _failure(self, response: httpx.Response) -> Exception:
        status = response.status_code
        cause = f"answered {status} ({self._reason(response)})"
        if status in (408, 429) or response.is_server_error:
            return _TransientError(cause, seconds_to_wait(response.headers.get("Retry-After", "")))
        if response.has_redirect_location:
            cause = f"redirects to {self._excerpt(response.headers['Location'].partition('?')[0])}"
            fix = "If you trust that address, give it as --endpoint"
        elif status in (401, 403):
            fix = f"Check the key in {KEY_VARIABLE}" if self._key else f"Set {KEY_VARIABLE}"
        else:
            fix = "Check --model, and --endpoint, which usually ends in /v1"
        return CbmError(f"{self._shown} {cause}. {fix}.")

    def _reason(self, response: httpx.Response) -> str:
        reason = _complaint(response).get("message") or response.text
        return self._excerpt(reason) or "no reason given"

    def _excerpt(self, said: object) -> str:
        line = " ".join(self._without_key(str(said)).split())
        return "".join(filter(str.isprintable, line[:200])) + "…" * (len(line) > 200)

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text


def seconds_to_wait(retry_after: str) -> float:
    """The wait that a `Retry-After` header asks for, as a number of seconds or as a date."""
    if re.fullmatch(r"\s*\d+(\.\d+)?\s*", retry_after):
        return float(retry_after)
    try:
        return max(0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    except ValueError:
        return 0


def _complaint(response: httpx.Response) -> dict[str, Any]:
    try:
        error = response.json()["error"]
    except (ValueError, LookupError, TypeError):
        return {}
    return error if isinstance(error, dict) else {"message": error}


def _completions_url(text: str) -> httpx.URL:
    """The URL to post to. Errors do not repeat `text`, which may hold a secret."""
    form = CbmError("--endpoint takes an address of the form http(s)://HOST[:PORT]/v1.")
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        raise form from None
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) not in range(2**16):
        raise form
    if url.userinfo:
        raise CbmError(f"--endpoint takes no user or password. Put the key in {KEY_VARIABLE}.")
    return url.copy_with(path=url.path.rstrip("/").removesuffix(_ROUTE) + _ROUTE)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
