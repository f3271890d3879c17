import sys

import pytest

from bench import openvino_peer


def test_openvino_is_not_imported_beside_the_package_that_reports(tmp_path, monkeypatch):
    for name in ("openvino", "openvino_telemetry"):
        (tmp_path / f"{name}.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RuntimeError, match="pip uninstall openvino-telemetry"):
        openvino_peer.library()
    assert "openvino" not in sys.modules
