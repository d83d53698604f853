"""The responder outside Triton, which has no way to make its thread fail."""

import importlib
import sys
from unittest import mock

import loraplex.engine  # noqa: F401  (so that it stays imported after the patch below)
from loraplex.runtime.status import InstanceStatus, State


def test_a_dead_responder_marks_its_instance_as_failed(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with mock.patch.dict(sys.modules, triton_python_backend_utils=mock.Mock()):
        responder_class = importlib.import_module("loraplex.serving.responder").Responder
    status = InstanceStatus.create("a", "g")
    status.set_ready()
    responder = responder_class(lambda request: None, status)
    responder.post([None])
    responder.close()
    assert status.state == State.FAILED
    assert status.failure.startswith("the responder has stopped: AttributeError")
