import pytest

from bayes_cnb import InputError
from bayes_cnb._runtime.output import replace_atomically, write_bytes


def test_failure_keeps_previous_file_and_deletes_temporary_file(tmp_path):
    target = tmp_path / "scores.csv"
    target.write_text("old")
    with pytest.raises(KeyboardInterrupt), replace_atomically(target) as temporary_path:
        temporary_path.write_text("partial")
        raise KeyboardInterrupt
    assert target.read_text() == "old"
    assert list(tmp_path.iterdir()) == [target]


def test_replacement_preserves_permissions(tmp_path):
    target = tmp_path / "scores.csv"
    target.touch(0o600)
    with replace_atomically(target) as temporary_path:
        temporary_path.write_text("new")
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("new", 0o600)


def test_missing_output_directory_raises(tmp_path):
    with (
        pytest.raises(InputError, match="directory does not exist"),
        replace_atomically(tmp_path / "no" / "x"),
    ):
        pass


def test_new_file_has_default_permissions(tmp_path):
    (reference_path := tmp_path / "reference").touch()
    write_bytes(b"new", target := tmp_path / "model.nc")
    assert (target.read_bytes(), target.stat().st_mode) == (b"new", reference_path.stat().st_mode)
