from tests.snippets import follow


def test_the_walk_through_for_pytorch(tmp_path):
    assert follow("start.md", tmp_path, "From PyTorch") == 3
