"""The text of csrc/, which a process reads once and keeps."""

import pytest

from engine_plugin.jit import _sources


def test_a_folder_that_cannot_be_listed_is_an_error_and_not_an_empty_one(monkeypatch, tmp_path):
    monkeypatch.setattr(_sources, "shipped", lambda folder: tmp_path / folder)
    with pytest.raises(FileNotFoundError, match="csrc"):
        _sources.sources.__wrapped__()
