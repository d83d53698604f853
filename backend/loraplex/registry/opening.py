"""Opens the registry that the setting `adapters` names."""

from loraplex.registry.disk_cache import DiskCache
from loraplex.registry.folder import FolderRegistry
from loraplex.registry.interface import Registry
from loraplex.runtime.cache_folder import cache_root
from loraplex.runtime.errors import InvalidArgumentError
from loraplex.runtime.paths import is_url, to_path
from loraplex.runtime.settings import Settings


def open_registry(settings: Settings) -> Registry | None:
    """Reads nothing of it, so a large or unreachable bucket delays no start."""
    if settings.adapters is None:
        return None
    if not is_url(settings.adapters):
        return FolderRegistry(to_path(settings.adapters).expanduser().absolute())
    try:
        from loraplex.registry.bucket import BucketRegistry
    except ImportError:
        raise InvalidArgumentError(
            "adapters in a bucket need the extra `storage`: run `pip install '.[storage]'`"
        ) from None
    folder = settings.disk_cache_dir
    home = to_path(folder).expanduser() if folder else cache_root() / "adapters"
    return BucketRegistry(settings.adapters, DiskCache(home, settings.disk_cache))
