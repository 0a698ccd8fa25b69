import httpx
import pytest

from ortserve.app.audio.form import AudioForm, read_form
from ortserve.app.errors import Invalid, Unsupported

FILE = {"file": ("é.wav", b"\r\n--\x00\xff" * 300_000)}


def multipart(data, files=FILE):
    request = httpx.Request("POST", "http://127.0.0.1", data=data, files=files)
    return request.headers["content-type"].encode(), memoryview(request.read())


def test_every_field_arrives():
    fields = {"model": "m", "language": "de", "prompt": "Größe", "response_format": "text"}
    fields |= {"temperature": 0.25, "stream": True}
    assert read_form(*multipart(fields)) == AudioForm(file=FILE["file"][1], **fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"stream": "false"},
        {"chunking_strategy": "auto"},
        {"language": "", "response_format": " ", "temperature": ""},
    ],
)
def test_a_field_that_asks_for_the_default_is_accepted(fields):
    assert read_form(*multipart(fields)) == AudioForm(FILE["file"][1], "", "", "", "json")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"temperature": "nan"}, "'temperature'.*from 0 to 1"),
        ({"temperature": "10"}, "'temperature'.*from 0 to 1"),
        ({"stream": "true", "response_format": "srt"}, "'stream'.*json or text"),
        ({"response_format": "ass"}, "srt, vtt, not 'ass'"),
        (
            {"response_format": "vtt", "timestamp_granularities[]": ["word", "segment"]},
            "verbose_json",
        ),
        ({"timestamp_granularities[]": "segment"}, "verbose_json"),
        ({"langauge": "de"}, "'langauge'.*the fields are file, model, language"),
        ({"language": ["de", "en"]}, "'language' twice"),
        ({"prompt": b"\xff"}, "'prompt' is not UTF-8"),
        ({"prompt": "a" * 20_000}, "'prompt' is longer than 16384"),
        ({"include[]": [""] * 40}, "more than 32 parts"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(fields, cause):
    with pytest.raises(Invalid, match=cause):
        read_form(*multipart(fields))


def test_a_body_that_is_no_whole_form_is_refused():
    kind, body = multipart({})
    with pytest.raises(Unsupported, match="multipart/form-data"):
        read_form(b"application/json", b"{}")
    with pytest.raises(Invalid, match="no 'file'"):
        read_form(*multipart({}, {"audio": b"RIFF"}))
    with pytest.raises(Invalid, match="ends before"):
        read_form(kind, body[:-100])
    for wrong in (b"multipart/form-data", b"multipart/form-data; boundary=other"):
        with pytest.raises(Invalid, match="boundary"):
            read_form(wrong, body)
