import pytest

from ortserve.app.bulk.inputs import check_input
from ortserve.app.bulk.inputs.folders import walk
from ortserve.app.bulk.job import BulkJob, Shard
from ortserve.app.errors import UserError


def test_a_linked_folder_is_read_and_a_circle_of_links_is_named(tmp_path):
    for name in ("input/own", "elsewhere"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "a.jpg").touch()
    (tmp_path / "input/linked").symlink_to(tmp_path / "elsewhere")
    assert sorted(walk(tmp_path / "input")) == ["linked/a.jpg", "own/a.jpg"]
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "input")
    with pytest.raises(UserError, match="linked/back is a link to a folder that holds it"):
        list(walk(tmp_path / "input"))


def test_images_beside_a_table_are_ambiguous_unless_it_is_the_output(tmp_path):
    job = BulkJob(model="m", input=tmp_path, output=tmp_path / "labels.parquet")
    for path in (tmp_path / "chart.png", job.output, Shard.parse("1/2").path(job.output)):
        path.touch()
    check_input(job)
    (tmp_path / "part-0.parquet").touch()
    with pytest.raises(UserError, match=r"both .*\('chart.png', 'part-0.parquet'\)"):
        check_input(job)


def test_the_output_may_lie_behind_a_link_among_the_images(tmp_path):
    (images := tmp_path / "images").mkdir()
    (tmp_path / "roomy").mkdir()
    (images / "out").symlink_to(tmp_path / "roomy")
    job = BulkJob(model="m", input=images, output=images / "out/labels.parquet")
    (images / "cat.png").touch()
    job.output.touch()
    check_input(job)
    (images / "out/other.parquet").touch()
    with pytest.raises(UserError, match=r"'out/other.parquet'"):
        check_input(job)
