import pytest

from app.bulk.inputs.folders import walk
from app.errors import UserError


def test_a_linked_folder_is_read_and_a_circle_of_links_is_named(tmp_path):
    for name in ("input/own", "elsewhere"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "a.jpg").touch()
    (tmp_path / "input/linked").symlink_to(tmp_path / "elsewhere")
    assert sorted(walk(tmp_path / "input")) == ["linked/a.jpg", "own/a.jpg"]
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "input")
    with pytest.raises(UserError, match="linked/back is a link to a folder that holds it"):
        list(walk(tmp_path / "input"))
