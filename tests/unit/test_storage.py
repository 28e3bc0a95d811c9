"""The storage contract, and the records that rest on it."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from airflow_tfsub.agent.store import open_store
from airflow_tfsub.errors import FormatError, SpecError
from airflow_tfsub.storage.records import Revised, Revisions
from airflow_tfsub.storage.stores import store_for


@pytest.fixture(params=["", "file://"])
def root(request, tmp_path):
    return f"{request.param}{tmp_path}/a b é"


@pytest.fixture
def store(root):
    return open_store(root)


def test_what_is_missing_is_told_from_what_is_empty(store, root):
    assert (store.stat(f"{root}/x"), store.entries(root), store.read_json(f"{root}/x")) == (None, [], None)
    with pytest.raises(FileNotFoundError):
        store.read(f"{root}/x")
    store.delete(f"{root}/x")
    store.write(f"{root}/x", b"")
    assert store.stat(f"{root}/x")[:3] == ("x", False, 0)


def test_a_log_is_appended_to_and_read_from_an_offset(store, root):
    store.append(f"{root}/log", b"abc")
    store.append(f"{root}/log", b"def")
    assert (store.read(f"{root}/log", 2, 3), store.read(f"{root}/log", 6)) == (b"cde", b"")


def test_of_racing_creators_exactly_one_wins(store, root):
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda n: store.create(f"{root}/once", b"%d" % n), range(32)))
    assert won.count(True) == 1
    assert store.read(f"{root}/once") == b"%d" % won.index(True)
    assert [entry.name for entry in store.entries(root)] == ["once"]


def test_a_rename_never_nests_or_replaces(store, root):
    store.write(f"{root}/draft/sub/file", b"new")
    store.write(f"{root}/taken/file", b"old")
    assert not store.rename(f"{root}/draft", f"{root}/taken")
    assert store.rename(f"{root}/draft", f"{root}/free/1")
    assert [entry.name for entry in store.walk(root)] == ["free/1/sub/file", "taken/file"]


def test_an_unknown_scheme_is_refused_by_field():
    with pytest.raises(SpecError, match="code: ftp:// cannot be read or written"):
        store_for("ftp://example.invalid/a", "code")


class Counter(Revised):
    count: int = 0


def test_no_update_of_a_record_is_lost(store, root):
    Revisions(store, root, Counter).save(Counter())
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: Revisions(store, root, Counter).update(lambda c: c.but(count=c.count + 1)), range(40)))
    assert Revisions(store, root, Counter).load().count == 40


@pytest.mark.parametrize(
    ("content", "message"),
    [(json.dumps({"format_version": 2, "count": []}), "format version 2.*Upgrade"), ("{", "is damaged")],
)
def test_a_newer_or_damaged_record_is_refused(store, root, content, message):
    store.write(f"{root}/000000001.json", content.encode())
    with pytest.raises(FormatError, match=message):
        Revisions(store, root, Counter).load()
