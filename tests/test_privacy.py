import pytest

import perfkit as pk
from perfkit import privacy
from tests.brief import sweep


@pytest.fixture(autouse=True)
def names(monkeypatch):
    masks = {"/home/user": "~", "lab7": "<host>", "user": "<user>"}
    monkeypatch.setattr(privacy, "_private_names", lambda: masks)


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("<user@lab7>", "<<user>@<host>>"),
        (r"b'error:\nlab7:\tuser'", r"b'error:\n<host>:\t<user>'"),
        ("/home/user/k.so of users", "~/k.so of users"),
    ],
)
def test_names_are_masked_once_wherever_they_stand(text, masked):
    assert privacy.anonymous(text) == privacy.anonymous(masked) == masked


def test_a_path_that_names_a_case_is_not_stored(tmp_path):
    results = sweep(pk.Polar((8,), (8,), name="/home/user/x"), "vendor", store=tmp_path / "run.jsonl")
    assert results["name"].item() == "~/x"
    assert "/home/user" not in (tmp_path / "run.jsonl").read_text()
