"""Reading from one repository of an OCI registry, with the user's login."""

import base64
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple
from urllib.request import parse_http_list, parse_keqv_list

import httpx2

from shepherd.errors import ShepherdError
from shepherd.models import addresses
from shepherd.sandbox.rootfs import logins

DIGEST = r"sha256:[0-9a-f]{64}"
_PART = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_NAME = re.compile(
    r"(?:(?P<host>(?:localhost|[\w-]+(?:\.[\w-]+)+|\[[0-9a-f:]+\])(?::\d{1,5})?|[\w-]+:\d{1,5})/)?"
    rf"(?P<path>{_PART}(?:/{_PART})*)(?::(?P<tag>\w[\w.-]{{0,127}}))?(?:@(?P<digest>{DIGEST}))?",
    re.ASCII,
)
_MANIFESTS = (
    "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, "
    "application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json"
)


class Unavailable(ShepherdError):
    """The registry cannot answer now, which says nothing about the image."""


class Name(NamedTuple):
    host: str
    path: str
    version: str  # A tag or a digest.

    @classmethod
    def parse(cls, text: str) -> "Name":
        """As Docker reads a name: the first part is a host if it has a dot or a port, or is localhost."""
        found = _NAME.fullmatch(text) if len(text) <= 512 else None
        port = re.search(r":(\d+)$", found["host"] or "") if found else None
        if not found or (port and not 0 < int(port[1]) < 1 << 16):
            hint = "Write docker://[HOST/]NAME[:TAG] or docker://[HOST/]NAME@sha256:DIGEST, with NAME in lower case."
            raise ShepherdError(f"{text!r:.120} is not the name of an image.", hint)
        host, path = (found["host"] or logins.HUB).lower().replace(f"index.{logins.HUB}", logins.HUB), found["path"]
        official = host == logins.HUB and "/" not in path
        return cls(host, f"library/{path}" if official else path, found["digest"] or found["tag"] or "latest")

    @property
    def is_pinned(self) -> bool:
        return ":" in self.version

    def __str__(self) -> str:
        return f"{self.host}/{self.path}{'@' if self.is_pinned else ':'}{self.version}"


class Registry:
    def __init__(self, name: Name) -> None:
        self._name, self._authorization, self._login = name, "", ""
        host = f"registry-1.{name.host}" if name.host == logins.HUB else name.host
        self._url = f"https://{host}/v2/{name.path}"
        timeout = httpx2.Timeout(60, connect=15)
        try:
            self._http = httpx2.Client(timeout=timeout, follow_redirects=True, mounts=addresses.direct(self._url))
        except (OSError, ValueError, ImportError, httpx2.InvalidURL) as error:  # Its text may quote a proxy's password.
            what = (
                "SSL_CERT_FILE or SSL_CERT_DIR" if isinstance(error, OSError) else "a proxy variable, such as https_proxy,"
            )
            raise ShepherdError(f"Cannot pull {name}, as {what} is not usable.", "Correct it, or unset it.") from None

    def close(self) -> None:
        self._http.close()

    @contextmanager
    def get(self, kind: str, version: str) -> Iterator[Iterator[bytes]]:
        """The bytes of one of its "manifests" or "blobs"."""
        try:
            response = self._send(f"/{kind}/{version}")
            if response.status_code == 401:  # Also when a token has expired, in the middle of a long pull.
                response.close()
                self._authorization = self._log_in(response.headers.get("www-authenticate", ""))
                response = self._send(f"/{kind}/{version}")
            try:
                self._check(response)
                yield response.iter_bytes()
            finally:
                response.close()
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            where = addresses.route(self._url.partition("/v2/")[0])
            cause = f"The connection to {where} failed ({str(error).rstrip('.') or type(error).__name__})."
            raise Unavailable(cause, "Check the name and the network. For a private CA, set SSL_CERT_FILE.") from None

    def _send(self, path: str) -> httpx2.Response:
        headers = {"accept": _MANIFESTS} | ({"authorization": self._authorization} if self._authorization else {})
        try:
            return self._http.send(self._http.build_request("GET", self._url + path, headers=headers), stream=True)
        except httpx2.ConnectError as error:
            # Like Docker, take plain HTTP from a registry on this machine. A bad certificate is another matter.
            if not (self._url.startswith("https:") and addresses.is_loopback(self._url)) or "CERTIFICATE" in str(error):
                raise
        self._url = self._url.replace("https:", "http:", 1)
        return self._send(path)

    def _check(self, response: httpx2.Response) -> None:
        name, status = self._name, response.status_code
        if status in (401, 403):
            hint = f"Check the name. If the image is private, run `docker login {name.host}`."
            raise ShepherdError(f"{name.host} refused access to {name.path}{self._login} (HTTP {status}).", hint)
        if status == 404:
            raise ShepherdError(f"There is no image {name}, or a part of it is missing.", "Check the name and the tag.")
        if status != 200:
            kind = Unavailable if status == 429 or status >= 500 else ShepherdError
            hint = f"Wait, or run `docker login {name.host}` for a higher limit." if status == 429 else "Try again later."
            raise kind(f"{name.host} answered HTTP {status} for {name.path}.", hint)

    def _log_in(self, challenge: str) -> str:
        """The Authorization header that answers a challenge."""
        login, (scheme, _, rest) = logins.find(self._name.host), challenge.partition(" ")
        self._login = " with your saved login" if login else " with no login"
        if scheme.lower() == "basic":
            return f"Basic {base64.b64encode(':'.join(login).encode()).decode()}" if login else ""
        with suppress(ValueError, LookupError, AttributeError, TypeError):
            fields = parse_keqv_list(parse_http_list(rest))
            answer = self._token_response(fields["realm"], fields.get("service", ""), login)
            self._check(answer)
            if re.fullmatch(r"[!-~]+", token := answer.json().get("token") or answer.json()["access_token"]):
                return f"Bearer {token}"
        raise ShepherdError(
            f"{self._name.host} asks for a login in a way that is not known.", "Check that it is a registry."
        )

    def _token_response(self, realm: str, service: str, login: logins.Login | None) -> httpx2.Response:
        if not (realm.startswith("https://") or (addresses.is_loopback(realm) and addresses.is_loopback(self._url))):
            raise ShepherdError(f"{self._name.host} asks for a login without TLS.", "Tell its administrator.")
        asked = {"service": service, "scope": f"repository:{self._name.path}:pull"}
        if login and login.user == logins.IDENTITY:
            grant = {"grant_type": "refresh_token", "refresh_token": login.secret, "client_id": "shepherd"}
            return self._http.post(realm, data=asked | grant, follow_redirects=False)
        return self._http.get(httpx2.URL(realm).copy_merge_params(asked), auth=login)
