"""The `loraplex` command, with short waits for a child that hangs. Run it as a module."""

from unittest import mock

HANG_SECONDS = 4

if __name__ == "__main__":
    # First, since other modules copy these as they are imported.
    mock.patch.multiple(
        "loraplex.launch.probe", HANG_SECONDS=HANG_SECONDS, _ASK_SECONDS=0.5
    ).start()
    # Any start counts as a healthy spell, so that one server can take fault after fault.
    mock.patch("loraplex.launch.supervisor._HEALTHY_SECONDS", 0).start()

    from loraplex.launch.cli import main

    raise SystemExit(main())
