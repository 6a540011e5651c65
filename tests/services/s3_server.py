"""Gives plain `s3://` URLs, whose endpoint and keys are in the environment. Import the `s3` fixture by name."""

import uuid

import pytest

from tests.services.stores.servers import BUCKET, HOST, KEY, REGION, SECRET, server


def variables():
    """Starts the server, and returns the environment variables that make clients use only this server."""
    endpoint = f"http://{HOST}:{server('s3').port}"
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_SESSION_TOKEN": "",
        "AWS_REGION": REGION,
        "AWS_DEFAULT_REGION": REGION,
        "AWS_EC2_METADATA_DISABLED": "true",
    }


@pytest.fixture
def s3(monkeypatch):
    """Returns a new, empty S3 URL. Processes that are already running must be given `variables()` explicitly."""
    for name, value in variables().items():
        monkeypatch.setenv(name, value)
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"
