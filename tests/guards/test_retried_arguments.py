"""A retry gets its arguments whole, or is not made."""

import asyncio
import io

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from werkzeug.datastructures import FileStorage

from tests.support.calls import Down


@pytest.fixture(params=["blocking", "async"])
def upload(request, breakers):
    """Its first attempt fails after it has read the data."""
    failures = [Down()]

    def upload(data):
        sent = data.read() if hasattr(data, "read") else b"".join(data)
        if failures:
            raise failures.pop()
        return sent

    async def upload_async(data):
        return upload(data)

    protect = breakers.protect("a", retries=1)
    if request.param == "blocking":
        return protect(upload)
    return lambda data: asyncio.run(protect(upload_async)(data=data))


@pytest.mark.parametrize(
    "make",
    [io.BytesIO, lambda data: SimpleUploadedFile("a", data), lambda d: FileStorage(io.BytesIO(d))],
)
def test_a_file_is_put_back_where_it_was(upload, make):
    file = make(b"--hello")
    file.read(2)
    assert upload(file) == b"hello"


@pytest.mark.parametrize("make", [iter, lambda parts: (part for part in parts)])
def test_an_iterator_that_may_be_spent_is_not_tried_again(upload, make, caplog):
    pytest.raises(Down, upload, make([b"he", b"llo"]))
    assert "cannot be read again" in caplog.text
