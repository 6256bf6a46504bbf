import pytest
from typer import Exit

import perfkit as pk
from perfkit.cli.comparing import compare
from tests.brief import CASES, sweep

# No change in a time is a regression with this drift, so the machine's speed cannot decide a test.
ANY_DRIFT = 1e9


@pytest.fixture
def store(tmp_path):
    def write(name, cases):
        sweep(cases, "vendor", store=tmp_path / name, isolate=False)
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("count", "status", "words"),
    [(1, 1, "absent from the new run: 1"), (2, 0, "0 of 2 rows"), (3, 0, "absent from the old run: 1")],
)
def test_a_new_run_that_lacks_rows_fails(store, capsys, count, status, words):
    with pytest.raises(Exit) as ended:
        compare(store("old", CASES[:2]), store("new", CASES[:count]), drift=ANY_DRIFT)
    assert ended.value.exit_code == status
    assert words in capsys.readouterr().out.splitlines()[-1]


def test_a_replay_is_refused(store, tmp_path):
    old = store("old", CASES[:2])
    (tmp_path / "new").write_bytes(old.read_bytes())
    with pytest.raises(pk.ContractError, match="2 of its rows are the old run's own"):
        compare(old, tmp_path / "new")
