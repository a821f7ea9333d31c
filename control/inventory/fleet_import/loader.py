"""Applies one section of a fleet file, and collects its conflicts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from dataclasses import replace as replace_fields
from typing import Any, Literal

import msgspec

from corepair.control.inventory.fleet_import import history, merge
from corepair.control.inventory.fleet_import.merge import Baseline, LiveValues, Values
from corepair.control.inventory.fleet_import.sections import Section
from corepair.control.state.cache import RecordKind
from corepair.placement.errors import InputError

ConflictReason = Literal["changed", "deleted", "missing_reference"]

_encode = msgspec.json.Encoder().encode
_decode_baseline = msgspec.json.Decoder(Baseline).decode


@dataclass(frozen=True, slots=True)
class Conflict:
    section: RecordKind
    name: str
    reason: ConflictReason
    key: str | None = None
    """The key of the entry in the file. Null if the whole record was deleted."""
    file_value: Any = None
    service_value: Any = None


class SectionLoader:
    def __init__(self, section: Section, entries: Sequence[Any], *, overwrite: bool) -> None:
        self.section, self.entries, self._overwrite = section, entries, overwrite
        self.records = [section.find_record(entry) for entry in entries]
        """As they were before `apply_entries`."""
        self.counts: Counter[str] = Counter()
        self.conflicts: list[Conflict] = []
        self._connection = section.transaction.connection
        self._keys = list(map(section.get_baseline_key, entries, self.records))
        self._old_baselines = history.read_baselines(self._connection, section.kind, self._keys)
        self._new_baselines: dict[str, str] = {}
        self._defaults = merge.get_defaults(entries[0].__class__) if entries else {}

    def apply_entries(self) -> None:
        section, missing, differing = self.section, [], []
        for key, entry, record in zip(self._keys, self.entries, self.records, strict=True):
            if record is None:
                missing.append((key, entry))
            elif self._confirm_unchanged(key, entry, record):
                self.counts["unchanged"] += 1
            else:
                differing.append((key, entry, record))
        records = [record for _, _, record in differing]
        history_keys = list(map(section.get_history_key, records))
        histories = history.read_value_histories(self._connection, section.kind, history_keys)
        unmodified = section.find_unmodified(records)
        for (key, entry, record), history_key in zip(differing, history_keys, strict=True):
            live = replace_fields(
                section.get_live_values(record),
                is_unmodified=history_key in unmodified,
                history=histories.get(history_key, {}),
            )
            self.counts[self._update_record(key, entry, record, live)] += 1
        deleted = section.find_deleted([entry for _, entry in missing])
        for key, entry in missing:
            is_deleted = entry.name in deleted or key in self._old_baselines
            self.counts[self._add_record(key, entry, is_deleted)] += 1

    def write_baselines(self) -> None:
        kind = self.section.kind
        history.write_baselines(self._connection, kind, self._new_baselines, self._old_baselines)

    def _set_baseline(self, key: str, baseline: Baseline) -> None:
        if (document := _encode(baseline).decode()) != self._old_baselines.get(key):
            self._new_baselines[key] = document

    def _confirm_unchanged(self, key: str, entry: Any, record: Any) -> bool:
        """True if `entry` changes neither `record` nor its baseline. Creates a missing baseline."""
        section = self.section
        is_match = section.matches_record(entry, record)
        if is_match and key in self._old_baselines and section.is_as_imported(record):
            return True
        values = section.get_file_values(entry)
        if not is_match and merge.find_differences(values, section.get_live_values(record)):
            return False
        values = merge.omit_defaults(values, self._defaults)
        if (document := self._old_baselines.get(key)) is not None:
            return _decode_baseline(document).values == values
        if section.has_value_history:
            self._set_baseline(key, Baseline(values))
        return section.has_value_history

    def _add_record(self, key: str, entry: Any, is_deleted: bool) -> str:
        section = self.section
        if is_deleted:
            self.conflicts.append(Conflict(section.kind, entry.name, "deleted"))
            if not self._overwrite:
                return "skipped"
        values = section.get_file_values(entry)
        if missing := section.find_missing_references(entry):
            self._report_conflicts(entry, "missing_reference", missing, values, {})
            return "skipped"
        section.save_entry(entry, None, list(values))
        self._set_baseline(key, Baseline(merge.omit_defaults(values, self._defaults)))
        return "added"

    def _update_record(self, key: str, entry: Any, record: Any, live: LiveValues) -> str:
        section, document = self.section, self._old_baselines.get(key)
        baseline = _decode_baseline(document) if document else None
        values = section.get_file_values(entry)
        differences = merge.find_differences(values, live)
        conflicts = merge.find_conflicts(values, live, baseline, self._defaults)
        applied = [name for name in differences if self._overwrite or name not in conflicts]
        missing = [name for name in section.find_missing_references(entry) if name in applied]
        applied = [name for name in applied if name not in missing]
        saved = record
        if applied:
            merged = section.merge_entry(entry, record, applied)
            try:
                section.validate_entry(merged)
            except InputError:
                # The edit is valid only together with the file's other values.
                if self._overwrite or not conflicts:
                    merged = section.merge_entry(entry, record, applied := list(values))
                else:
                    conflicts, applied = [*conflicts, *applied], []
            if applied:
                saved = section.save_entry(merged, record, applied)
        self._report_conflicts(entry, "changed", conflicts, values, live.stored)
        self._report_conflicts(entry, "missing_reference", missing, values, live.stored)
        skipped = [name for name in differences if name not in applied]
        if baseline or applied or live.is_unmodified or section.has_value_history:
            baseline = merge.advance_baseline(baseline, values, live, skipped, self._defaults)
            self._set_baseline(key, baseline)
        return "updated" if saved is not record else "skipped" if skipped else "unchanged"

    def _report_conflicts(
        self, entry: Any, reason: ConflictReason, names: list[str], values: Values, stored: Values
    ) -> None:
        for name in names:
            key = "group" if name == "groups" else name
            self.conflicts.append(
                Conflict(self.section.kind, entry.name, reason, key, values[name], stored.get(name))
            )
