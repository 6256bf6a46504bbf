"""Finding the stored runs that a call may use again."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from perfkit.store.file import Record


class StoredRuns:
    def __init__(self, records: Sequence[Record], call: str) -> None:
        self._by_key: dict[str, list[Record]] = defaultdict(list)
        self._interrupted: set[int] = set()
        for record in records:
            for key in record.keys:
                self._by_key[key].append(record)
            if record.call == call and record.ends_call:
                self._interrupted.clear()
            elif record.call == call:
                self._interrupted.add(id(record))

    @property
    def was_interrupted(self) -> bool:
        """Return whether the last such call ended before its last run."""
        return bool(self._interrupted)

    def latest(self, keys: Sequence[str], devices: Collection[str], only_interrupted: bool) -> Record | None:
        """Return these rows from the last run that has them all. Rows of two runs cannot be paired."""
        for record in reversed(self._by_key.get(keys[0], ())):
            positions = {key: position for position, key in enumerate(record.keys)}
            if positions.keys() >= set(keys) and record.rows[0]["device"] in devices:
                if only_interrupted and id(record) not in self._interrupted:
                    return None
                rows = [record.rows[positions[key]] for key in keys]
                files = [record.files[positions[key]] if record.files else {} for key in keys]
                return replace(record, keys=keys, rows=rows, files=files)
        return None
