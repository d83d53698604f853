"""The limits that a container sets on this process."""

from pathlib import Path


def read_cgroup(name: str) -> list[int]:
    """A container's limit, or nothing where there is none."""
    try:
        return [int(word) for word in Path("/sys/fs/cgroup", name).read_text().split()]
    except (OSError, ValueError):
        return []
