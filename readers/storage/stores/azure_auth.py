"""Authorizes requests to Azure, with the credentials that pyarrow would choose for the same settings."""

import base64
import binascii
import hmac
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, urlsplit

from readers.storage.stores.client import importing
from seqcodecs import libraries

if TYPE_CHECKING:
    from requests import PreparedRequest

ADVICE = "check the SAS token, or the credentials in use"

_SCOPE = "https://storage.azure.com/.default"
# A signature covers these headers, in this order.
_SIGNED_HEADERS = (
    *("Content-Encoding", "Content-Language", "Content-Length", "Content-MD5", "Content-Type", "Date"),
    *("If-Modified-Since", "If-Match", "If-None-Match", "If-Unmodified-Since", "Range"),
)


def needs_token(settings: Mapping[str, Any]) -> bool:
    return not (
        settings.get("sas_token") or settings.get("account_key") or settings.get("credential_kind") == "anonymous"
    )


def choose(settings: Mapping[str, Any]) -> "Callable[[PreparedRequest], PreparedRequest] | None":
    """Returns None if a request needs no header: a SAS token is part of its URL."""
    if not needs_token(settings):
        return _SharedKey(settings["account_name"], settings["account_key"]) if settings.get("account_key") else None
    if settings["blob_storage_scheme"] != "https":
        raise PermissionError("without TLS, Azure needs a SAS token, an account key or credential_kind=anonymous")
    return _BearerToken(settings)


class _SharedKey:
    """Signs a request with the key of the account, as Azure's "Authorize with Shared Key" describes."""

    def __init__(self, account: str, key: str) -> None:
        self._account = account
        try:
            self._key = base64.b64decode(key)
        except binascii.Error:
            raise PermissionError("the account key is not valid base64") from None

    def __call__(self, request: "PreparedRequest") -> "PreparedRequest":
        url = urlsplit(request.path_url)
        headers = {name.lower(): value for name, value in request.headers.items()}
        if headers.get("content-length") == "0":
            del headers["content-length"]
        lines = [
            str(request.method),
            *(headers.get(name.lower(), "") for name in _SIGNED_HEADERS),
            *(f"{name}:{value}" for name, value in sorted(headers.items()) if name.startswith("x-ms-")),
            f"/{self._account}{url.path}",
            *(f"{name}:{value}" for name, value in sorted(parse_qsl(url.query))),
        ]
        signature = base64.b64encode(hmac.digest(self._key, "\n".join(lines).encode(), "sha256")).decode()
        request.headers["Authorization"] = f"SharedKey {self._account}:{signature}"
        return request


class _BearerToken:
    """Adds a token of Microsoft Entra ID. azure-identity keeps it, and renews it before it expires."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        with importing(libraries.FOR_AZURE_TOKENS):
            from azure import identity
        try:
            self._get_token = identity.get_bearer_token_provider(_credential(settings), _SCOPE)
        except ValueError as error:  # A setting is missing, or not valid.
            raise PermissionError(f"access was denied; {ADVICE} ({error})") from None
        self._lock = threading.Lock()  # Otherwise each waiting request would fetch a token of its own.
        self._had_token = False

    def __call__(self, request: "PreparedRequest") -> "PreparedRequest":
        from azure.core.exceptions import AzureError

        try:
            with self._lock:
                request.headers["Authorization"] = f"Bearer {self._get_token()}"
        except AzureError as error:
            # The library raises the same error for a refusal and for an outage of the token server.
            if self._had_token:
                raise OSError(f"the token could not be renewed: {error}") from None
            raise PermissionError(f"access was denied; {ADVICE} ({error})") from None
        self._had_token = True
        return request


def _credential(settings: Mapping[str, Any]) -> Any:
    from azure import identity

    if settings.get("client_secret"):
        return identity.ClientSecretCredential(settings["tenant_id"], settings["client_id"], settings["client_secret"])
    if settings.get("client_id"):
        return identity.ManagedIdentityCredential(client_id=settings["client_id"])
    return {
        "default": identity.DefaultAzureCredential,
        "cli": identity.AzureCliCredential,
        "environment": identity.EnvironmentCredential,
        "workload_identity": identity.WorkloadIdentityCredential,
    }[settings.get("credential_kind", "default")]()
