"""The per-process container of the settings, the database and the fleet store."""

from collections.abc import Callable
from threading import RLock
from typing import Any, Self, TypeVar, cast

from corepair.control.db import schema
from corepair.control.db.database import Database
from corepair.control.settings import (
    OpenStackSettings,
    SectionT,
    Settings,
    SettingsSection,
    read_settings,
)
from corepair.control.state.store import FleetStore

T = TypeVar("T")


class Service:
    """One instance per process. It is not fork-safe."""

    def __init__(self, settings: Settings, *section_settings: SettingsSection) -> None:
        """Opens no connection. Sections not in `section_settings` are read from the environment."""
        self.settings = settings
        self.database = Database(settings, schema.get_known_revisions())
        self._settings_by_type = {
            type(section): section for section in (settings, *section_settings)
        }
        has_cloud = bool(self.get_settings(OpenStackSettings).openstack_cloud)
        self.store = FleetStore(self.database, settings, requires_measurement=has_cloud)
        self._singletons: dict[Callable[[Service], Any], Any] = {}
        self._singleton_lock = RLock()

    @classmethod
    def open(cls, settings: Settings | None = None, *section_settings: SettingsSection) -> Self:
        """Create a service and migrate its schema or, if `migrate` is false, require it current."""
        service = cls(settings or read_settings(Settings), *section_settings)
        try:
            (
                schema.migrate_database
                if service.settings.migrate
                else schema.require_current_schema
            )(service.database)
        except BaseException:
            service.close()
            raise
        return service

    def get_settings(self, section_type: type[SectionT]) -> SectionT:
        if section_type not in self._settings_by_type:
            self._settings_by_type[section_type] = read_settings(section_type)
        return cast(SectionT, self._settings_by_type[section_type])

    def get_singleton(self, factory: Callable[["Service"], T]) -> T:
        """The result of `factory(service)`, which is called once per process."""
        if factory not in self._singletons:
            with self._singleton_lock:
                if factory not in self._singletons:
                    self._singletons[factory] = factory(self)
        return cast(T, self._singletons[factory])

    def close(self) -> None:
        self.store.close()
        self.database.close()
