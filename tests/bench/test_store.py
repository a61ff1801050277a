import errno
import json
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ibpy
from ibpy.bench import BenchError, compare, document, load, save
from ibpy.bench._results.store import _checksum, _parse
from tests.bench.made_up import made_up_run

RUN = made_up_run(layouts=("shared",), strategies=("napi",), repeats=2)
TEXT = json.dumps(document(RUN))


def refusal(tmp_path, content):
    path = tmp_path / "a run.json"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(BenchError, match="a run.json: ") as caught:
        load(path)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_saved_run_comes_back_whole(tmp_path):
    save(RUN, tmp_path / "run.json")
    assert load(tmp_path / "run.json") == RUN
    assert [path.name for path in tmp_path.iterdir()] == ["run.json"]


def is_within(old, new):
    if isinstance(old, dict):
        return all(key in new and is_within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new


@pytest.mark.parametrize("version", [1, 2])
def test_a_file_of_each_format_opens_with_every_figure_as_it_was(version):
    path = Path(__file__).with_name("data") / f"format-{version}.json"
    stored, now = json.loads(path.read_text()), json.loads(json.dumps(document(load(path))))
    assert stored["format"] == version
    for key in stored.keys() - {"format", "checksum", "units", "caveats"}:
        assert is_within(stored[key], now[key]), key
    assert compare(RUN, load(path))[0]["cpu"]["ratio"]


def test_reformatting_is_not_editing(tmp_path):
    def as_jq_does(text):
        return int(float(text)) if float(text).is_integer() else float(text)

    text = json.dumps(json.loads(TEXT, parse_float=as_jq_does), indent=1, sort_keys=True)
    (tmp_path / "run.json").write_text("\ufeff" + text.replace("\n", "\r\n"))
    assert load(tmp_path / "run.json") == RUN


@pytest.mark.parametrize("length", [1, 14, len(TEXT) // 2, len(TEXT) - 1])
def test_a_file_that_is_cut_short(tmp_path, length):
    assert "cut short" in refusal(tmp_path, TEXT[:length])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("[1, 2]", "not a result"),
        (b"\x89PNG\r\n\xff", "not a result"),
        ('{"a": ' * 10**5 + "1" + "}" * 10**5, "nested too deeply"),
        ('{"format": 3}', "newer version"),
        (TEXT.replace('"format": 2', '"format": 3'), "newer version"),
        (TEXT.replace('"lost": 50000', '"lost": 0', 1), "edited"),
        (TEXT.replace('"lost": 50000', '"lost": NaN', 1), "edited"),
        (TEXT.replace('"lost": 50000', '"lost": 1e999', 1), "edited"),
        (TEXT.replace("not measured", "holds", 1), "edited"),
        (TEXT.replace('"checksum"', '"removed"'), "edited"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_cause_is_named(tmp_path, content, cause):
    assert cause in refusal(tmp_path, content)


def places(value):
    children = value.items() if isinstance(value, dict) else enumerate(value)
    for key, child in children:
        yield value, key
        if isinstance(child, dict | list):
            yield from places(child)


@given(
    st.integers(0, 10**6),
    st.sampled_from([None, True, -1, 0, 7, 1e-300, 10**18, 10**30, "", "napi", [], [0], {}]),
)
def test_a_fresh_checksum_over_bad_content_is_refused_or_harmless(where, value):
    stored = json.loads(TEXT)
    del stored["checksum"]
    candidates = list(places([stored["plan"], stored["nodes"], stored["trials"][:2]]))
    parent, key = candidates[where % len(candidates)]
    parent[key] = value
    stored["checksum"] = _checksum(json.dumps(stored))
    try:
        run = _parse(json.dumps(stored).encode())
    except (BenchError, ValueError) as error:
        assert type(error).__module__.startswith("ibpy")  # noqa: PT017
    else:
        assert document(run)["results"]


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError(28, os.strerror(28))

    (path := tmp_path / "run.json").write_text("old")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(BenchError, match="No space left"):
        save(RUN, path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_missing_file_is_an_error_of_ibpys_and_of_the_usual_class(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing.json") as raised:
        load(tmp_path / "missing.json")
    assert isinstance(raised.value, ibpy.Error)
    assert raised.value.errno == errno.ENOENT
